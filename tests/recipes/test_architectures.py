"""`lm` beside transformers itself, on the architectures that differ from llama."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import paceline
from paceline.base.errors import InputError
from paceline.data.text.vocabulary import load_vocabulary
from paceline.model.lm.recipe import LanguageModel
from tests.recipes.samples import LLAMA
from tests.system import harness

SMALL = LLAMA | {"num_key_value_heads": 2}
MIXTRAL = SMALL | {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 1.0}
NEOX = LLAMA | {"model_type": "gpt_neox"}
DOCUMENTS = ["one document", "another", "third", "and one more that is longer"]


def recipe_for(config, **data):
    torch.manual_seed(0)
    return LanguageModel({"config": config}, {"path": "x", "max_length": 32, **data})


def batch_of(tmp_path, **data):
    (tmp_path / "text.txt").write_text("\n\n".join(DOCUMENTS))
    return paceline.Loader(path=tmp_path / "text.txt", max_length=32, batch_size=2, **data).get_batch()


@pytest.mark.parametrize("packing", ["pad", "best_fit"])
def test_a_mixture_of_experts_keeps_its_balancing_loss(tmp_path, packing):
    recipe, batch = recipe_for(MIXTRAL, packing=packing), batch_of(tmp_path, packing=packing)
    model = recipe.build().eval()
    starts = (batch["position_ids"] == 0) & (batch["attention_mask"] == 1)
    ids = batch["input_ids"][batch["attention_mask"] == 1]
    alone = ids.tensor_split(starts[batch["attention_mask"] == 1].nonzero().flatten()[1:])
    padded = torch.nn.utils.rnn.pad_sequence(alone, batch_first=True, padding_value=-100)
    inputs = {"input_ids": padded.clamp(0), "attention_mask": padded >= 0, "labels": padded}
    theirs = model(**inputs, output_router_logits=True)
    assert theirs.aux_loss > 1
    torch.testing.assert_close(recipe.loss(model, batch), theirs.loss)


@pytest.mark.parametrize("packing", ["pad", "concat", "best_fit"])
def test_an_encoder_is_refused(packing):
    with pytest.raises(InputError, match="see those after it"):
        recipe_for(LLAMA | {"model_type": "bert"}, packing=packing).build()


def test_flash_attention_gets_packed_rows_as_one(tmp_path):
    """Its kernel needs a GPU, so this checks the input: transformers finds documents only in a lone row."""
    shapes = []

    def attend(module, query, *more, **options):
        shapes.append((query.shape[0], tuple(options["position_ids"].shape)))
        return transformers.AttentionInterface()["sdpa"](module, query, *more, **options)

    transformers.AttentionInterface.register("like_flash", attend)
    recipe = recipe_for(LLAMA)
    model = recipe.build()
    model.config._attn_implementation = "like_flash"
    recipe.loss(model, batch_of(tmp_path))
    assert shapes == [(1, (1, 64))]


@pytest.mark.parametrize("trusted", [None, False, True])
def test_auto_tokenizer_gives_the_trained_ids_beside_qwen2(tmp_path, trusted):
    recipe = recipe_for(SMALL | {"model_type": "qwen2"}, tokenizer=write_tokenizer(tmp_path / "own"))
    recipe.export(recipe.build(), tmp_path / "out")
    text = "the quick 1234 cafe\u0301 fox"
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=trusted)
    assert loaded.encode(text) == recipe.vocabulary.encode(text)


def write_tokenizer(folder, **settings):
    load_vocabulary("bytes").save(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(folder)


def test_an_export_keeps_add_bos_token(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "own", add_bos_token=True, bos_token="<|endoftext|>")
    recipe = recipe_for(LLAMA, tokenizer=tokenizer)
    recipe.export(recipe.build(), tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("a") == [256, ord("a")]


def test_an_export_names_the_dtype_of_its_weights(pretrained, tmp_path):
    recipe = LanguageModel(
        {"pretrained": pretrained}, {"path": "x", "tokenizer": pretrained, "max_length": 8}
    )
    model = recipe.build()
    model.config.dtype = torch.bfloat16
    recipe.export(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("config", [MIXTRAL, NEOX], ids=lambda config: config["model_type"])
def test_an_export_has_the_tensors_of_save_pretrained(tmp_path, config):
    job = harness.write_job(tmp_path, 2, data={"packing": "pad"}, model={"recipe": "lm", "config": config})
    harness.paceline("run", job)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").save_pretrained(
        tmp_path / "again"
    )
    ours, theirs = (load_file(tmp_path / each / "model.safetensors") for each in ("run/model", "again"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    figures = harness.paceline("eval", tmp_path / "run")
    (tmp_path / "run/checkpoints").rename(tmp_path / "gone")
    assert harness.paceline("eval", tmp_path / "run") == figures
    assert harness.paceline("sample", tmp_path / "run", "--prompt", "the", "--length", 3).startswith("the")
