"""The recipes' losses, each against a plainer way to compute it."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score, roc_auc_score

from paceline import F1, Auc, InputError, LanguageModel, Loader, Recipe
from paceline.config.optimizer import OptimizerConfig
from paceline.config.tensor_spec import TensorSpec
from paceline.model.classify.recipe import Classifier
from paceline.model.evaluation import evaluate
from paceline.model.lm.dpo import Dpo
from paceline.model.load import build_model
from paceline.model.metrics import combine
from tests.recipes.lora_subclass import Lora
from tests.recipes.samples import LLAMA, write_encoder, write_preferences, write_reviews
from tests.system.harness import write_text

GEMMA = LLAMA | {
    "model_type": "gemma2",
    "head_dim": 8,
    "num_key_value_heads": 1,
    "final_logit_softcapping": 0.1,
}


def loss_and_gradients(options, data):
    model = build_model(recipe := LanguageModel(options, data), 0).eval()
    (loss := recipe.loss(model, Loader(**data).get_batch())).backward()
    return [loss, *(each.grad for each in model.parameters() if each.requires_grad)]


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"config": LLAMA}, {"loss_chunk_tokens": 37}),
        ({"config": GEMMA}, {"loss_chunk_tokens": 37}),
        ({"config": LLAMA | {"model_type": "phi"}}, {"loss_chunk_tokens": 1000}),
        ({"config": LLAMA, "lora": True}, {"loss_chunk_tokens": 37, "attention": "varlen"}),
        ({"config": LLAMA | {"num_key_value_heads": 1}}, {"attention": "varlen"}),
    ],
)
def test_chunks_and_variable_lengths_change_only_the_rounding(tmp_path, options, more):
    write_text(tmp_path / "a.txt", 50, 0)
    data = {"path": str(tmp_path / "a.txt"), "max_length": 96}
    torch.testing.assert_close(loss_and_gradients(options | more, data), loss_and_gradients(options, data))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"config": LLAMA | {"model_type": "cohere"}, "loss_chunk_tokens": 8},
            "remove model.loss_chunk_tokens",
        ),
        ({"config": GEMMA, "attention": "varlen"}, "remove model.attention"),
        ({"config": LLAMA, "lora": {"rank": 4}}, "model.lora: unknown key 'rank'"),
    ],
)
def test_what_would_be_another_loss_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        LanguageModel(options, {"path": "x"}).build()


def test_a_subclass_may_bring_its_own_adapters(pretrained, tmp_path):
    recipe = Lora(
        {"pretrained": pretrained, "lora": {"r": 2}}, {"path": "x", "tokenizer": pretrained, "max_length": 8}
    )
    recipe.export(model := recipe.build(), tmp_path)
    assert recipe._convert_weights(model) is None
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_is_the_papers_loss(pretrained, tmp_path, lora):
    write_preferences(tmp_path / "a.jsonl", 8)
    data = {"path": str(tmp_path / "a.jsonl"), "tokenizer": pretrained, "max_length": 64}
    data |= {"chosen_column": "chosen", "rejected_column": "rejected"}
    model = build_model(recipe := Dpo({"pretrained": pretrained, "lora": lora, "beta": 0.3}, data), 0)
    for each in (each for each in model.parameters() if each.requires_grad):
        each.data += 0.05 * torch.randn_like(each)
    batch = Loader(**data).get_batch()
    reference = transformers.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)

    def gain(ids, labels):
        new, old = (each(input_ids=ids[None], labels=labels[None]).loss for each in (model.policy, reference))
        return (old - new) * (labels >= 0).sum()

    gains = torch.stack(list(map(gain, batch["input_ids"].flatten(0, 1), batch["labels"].flatten(0, 1))))
    expected = -(0.3 * (gains[::2] - gains[1::2])).sigmoid().log().mean()
    assert recipe.loss(model, batch).item() == pytest.approx(expected.item(), abs=1e-5)


def test_classify_has_transformers_loss(tmp_path):
    write_reviews(tmp_path / "a.csv", 20)
    folder = str(write_encoder(tmp_path / "bert"))
    data = {"path": str(tmp_path / "a.csv"), "tokenizer": folder, "label": "label"}
    model = build_model(recipe := Classifier({"pretrained": folder}, data), 0).eval()
    batch = Loader(**data).get_batch()
    assert recipe.class_names() == ["bad", "good", "so-so"]
    assert recipe.loss(model, batch) == model(**batch).loss


def test_f1_is_that_of_all_rows_together():
    class Given(Recipe):
        build = loss = None

        def evaluate(self, model, batch):
            return {"loss": 0.0, "f1": F1(*batch["rows"].T)}

    rows = torch.randint(5, (30, 2), generator=torch.Generator().manual_seed(0))
    figures = combine([evaluate(Given(), None, {"rows": each}) for each in rows.split(7)])
    assert figures["f1"] == pytest.approx(f1_score(*rows.T, average="macro"))


def test_muon_leaves_all_but_hidden_matrices_to_adamw():
    config = OptimizerConfig.parse({"name": "muon", "lr": 0.1, "momentum": 0.9, "betas": [0.9, 0.95]})
    tensors = (
        TensorSpec(
            name=name, dtype="float32", shape=(4, 4), role="trained", is_hidden_matrix=name == "hidden"
        )
        for name in ("hidden", "head")
    )
    assert [each.optimizer for each in config.configure(tuple(tensors))] == [
        {"name": "muon", "lr": 0.1, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"},
        {"name": "adamw", "lr": 0.1, "betas": [0.9, 0.95]},
    ]


def test_auc_by_weight_and_by_group():
    class Given(Recipe):
        build = loss = None

        def evaluate(self, model, batch):
            scores, labels, weights, groups = batch["rows"].T
            return {
                "loss": 0.0,
                "all": Auc(scores, labels, weights),
                "each": Auc(scores, labels, weights, groups + 2**60),
            }

    draw = torch.Generator().manual_seed(0)
    rows = torch.stack([torch.randint(most, (200,), generator=draw) for most in (9, 2, 4, 3)], 1)
    rows[rows[:, 3] == 2, 1] = 1
    figures = combine([evaluate(Given(), None, {"rows": each}) for each in rows.split(37)])
    groups = [rows[rows[:, 3] == group] for group in (0, 1)]
    whole, *own = (
        roc_auc_score(each[:, 1], each[:, 0], sample_weight=each[:, 2]) for each in (rows, *groups)
    )
    assert figures["all"] == pytest.approx(whole)
    assert figures["each"] == pytest.approx(
        np.average(own, weights=[int(each[:, 2].sum()) for each in groups])
    )
