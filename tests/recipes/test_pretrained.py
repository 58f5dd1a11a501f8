"""`lm` from a pretrained model: what it refuses, samples and exports."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
import torch
import transformers

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.model.lm.recipe import LanguageModel
from paceline.model.load import build_model
from paceline.model.pretrained.options import LanguageModelOptions
from tests.recipes.samples import POSITIONS, TEMPLATE


def recipe_for(pretrained, options=None, **data):
    settings = {"path": "x", "tokenizer": pretrained, "max_length": POSITIONS, **data}
    return LanguageModel({"pretrained": pretrained, **(options or {})}, DataConfig.parse(settings))


def check(recipe):
    LanguageModelOptions.of(recipe.options).check_data(recipe.data)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, {"max_length": 65}, "set data.max_length = 64 or less"),
        ({"config": {"max_position_embeddings": 32}}, {}, "set data.max_length = 32 or less"),
        ({}, {"tokenizer": "bytes"}, 'Remove data.tokenizer, or set data.tokenizer = "/'),
        ({"pretrained": "/no/such/folder"}, {}, "model.pretrained: cannot find '/no/such/folder'"),
        ({"pretraned": "x"}, {}, "Did you mean 'pretrained'"),
        ({}, {"kind": "image"}, 'needs data.kind = "text"'),
    ],
)
@pytest.mark.parametrize("checker", [check, LanguageModel.build])
def test_the_launcher_and_a_trainer_refuse_alike(pretrained, checker, options, data, message):
    with pytest.raises(InputError, match=message):
        checker(recipe_for(pretrained, options, **data))


def test_a_model_that_brings_code_is_refused_without_a_question(pretrained, tmp_path, monkeypatch):
    folder = shutil.copytree(pretrained, tmp_path / "model")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(own))
    monkeypatch.setattr("builtins.input", lambda question: pytest.fail(question))
    with pytest.raises(InputError, match="brings code of its own"):
        recipe_for(str(folder)).build()


def test_the_launcher_refuses_without_torch_and_before_anything_starts(pretrained, tmp_path):
    job = {"data": {"path": "x"}, "model": {"recipe": "lm", "pretrained": pretrained}, "train": {"steps": 1}}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(job))
    command = [sys.executable, "-X", "importtime", "-m", "paceline_launcher", "run", tmp_path / "job.toml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "set data.max_length = 64 or less" in result.stderr
    assert not {"torch", "transformers"} & set(result.stderr.split())
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("stored", [{"n_positions": 8}, {"text_config": {"max_position_embeddings": 8}}])
def test_positions_are_found_under_other_names(tmp_path, stored):
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="max_length = 8 or less"):
        check(recipe_for(str(tmp_path), tokenizer="bytes"))


def test_more_positions_can_be_asked_for(pretrained):
    recipe = recipe_for(pretrained, {"config": {"max_position_embeddings": 128}}, max_length=128)
    assert recipe.build().config.max_position_embeddings == 128


def test_the_models_tokenizer_may_gain_tokens_while_they_fit(pretrained, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path / "few")
    check(recipe_for(pretrained, tokenizer=tmp_path / "few"))
    tokenizer.add_tokens([f"<tool{number}>" for number in range(100)])
    tokenizer.save_pretrained(tmp_path / "many")
    with pytest.raises(InputError, match="the tokenizer has 401 ids and the model only 400"):
        check(recipe_for(pretrained, tokenizer=tmp_path / "many"))


@torch.no_grad()
def likeliest(model, ids, count, size):
    """With no cache, and none of the model's own settings."""
    for _ in range(count):
        ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1, :size].argmax())]
    return ids


def test_a_sample_feeds_each_token_once_and_takes_the_likeliest(pretrained):
    recipe = recipe_for(pretrained)
    model, vocabulary, fed = recipe.build().eval(), recipe.vocabulary, []
    prompt = vocabulary.encode("the quick brown")
    expected = vocabulary.decode(likeliest(model, prompt, 12, vocabulary.size))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    assert recipe.sample(model, prompt="the quick brown", length=12, temperature=0) == expected
    assert fed == [len(prompt)] + [1] * 11


def test_a_sample_goes_on_past_the_models_positions_and_past_an_end_of_text():
    config = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2}
    recipe = LanguageModel({"config": config}, DataConfig.parse({"path": "x", "max_length": 8}))
    model, script = recipe.build().eval(), iter([*b"a" * 20, 256, *b"bb"])
    model.lm_head.register_forward_hook(lambda *hook: hook[2].index_fill(-1, torch.tensor(next(script)), 1e4))
    sample = recipe.sample(model, prompt="a long prompt ", length=23, temperature=1)
    assert sample == f"a long prompt {'a' * 20}\n\nbb"


def test_after_conversations_the_prompt_is_a_users_message(pretrained):
    recipe = recipe_for(pretrained, messages_column="messages")
    model, tokenizer = recipe.build().eval(), transformers.AutoTokenizer.from_pretrained(pretrained)
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "a dog"}], add_generation_prompt=True)
    answer = tokenizer.decode(likeliest(model, asked["input_ids"], 6, len(tokenizer))[-6:])
    assert (
        recipe.sample(model, prompt="a dog", length=6, temperature=0) == f"user: a dog\nassistant: {answer}"
    )


def test_the_export_keeps_every_named_chat_template(pretrained, tmp_path):
    source = Path(shutil.copytree(pretrained, tmp_path / "source"))
    (source / "chat_template.jinja").unlink()
    templates = {"default": TEMPLATE, "tool_use": "tools"}
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    recipe = recipe_for(str(source))
    recipe.export(recipe.build(), tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (exported.chat_template, exported.model_max_length) == (templates, POSITIONS)


@pytest.mark.parametrize(
    ("prepare", "is_training"),
    [
        (lambda model: model, True),
        (lambda model: model.eval(), False),
        (lambda model: model.requires_grad_(False), False),
    ],
    ids=["as loaded", "put in eval mode", "frozen"],
)
def test_a_pretrained_model_in_a_wrapper_trains_with_its_dropout(pretrained, prepare, is_training):
    def build():
        backbone = prepare(transformers.AutoModel.from_pretrained(pretrained))
        return torch.nn.Sequential(backbone, torch.nn.Linear(16, 2))

    backbone, _ = build_model(SimpleNamespace(build=build), 0)
    assert {module.training for module in backbone.modules()} == {is_training}
