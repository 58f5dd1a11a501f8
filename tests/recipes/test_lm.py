import pytest
import torch

import paceline
from paceline.base.errors import InputError
from paceline.model.lm.recipe import LanguageModel
from tests.recipes.samples import LLAMA

GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}
BLOOM = {"model_type": "bloom", "hidden_size": 16, "n_layer": 1, "n_head": 2}


def recipe_for(config, **data):
    torch.manual_seed(0)
    return LanguageModel({"config": config}, {"path": "x", "max_length": 32, **data})


@pytest.mark.parametrize("config", [LLAMA, GPT2])
def test_a_packed_row_has_the_loss_of_its_documents_alone(tmp_path, config):
    documents = ["one document", "another", "third"]
    (tmp_path / "text.txt").write_text("\n\n".join(documents))
    (batch,) = paceline.Loader(path=tmp_path / "text.txt", max_length=32, batch_size=1)
    recipe = recipe_for(config)
    model = recipe.build().eval()
    alone = [torch.tensor([[*document.encode(), 256]]) for document in documents]
    total = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    assert recipe.weight(batch) == sum(map(len, documents))
    torch.testing.assert_close(recipe.loss(model, batch), total / recipe.weight(batch))


def test_a_model_that_mixes_packed_documents_is_refused():
    with pytest.raises(InputError, match="attend to each other"):
        recipe_for(BLOOM).build()
    assert recipe_for(BLOOM, packing="pad").build().training


def test_norms_and_biases_get_no_weight_decay():
    recipe = recipe_for(GPT2)
    for name, parameter in recipe.build().named_parameters():
        is_spared = "ln_" in name or name.endswith("bias")
        assert recipe.optimizer_overrides(name, parameter) == ({"weight_decay": 0.0} if is_spared else {})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "set pretrained"),
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        (LLAMA | {"hiden_size": 8}, "Did you mean 'hidden_size'"),
        (LLAMA | {"vocab_size": 100}, "the tokenizer has 257 ids"),
        (LLAMA | {"num_attention_heads": 3}, "cannot build this model"),
        (GPT2 | {"n_positions": 8}, "set data.max_length"),
        (GPT2 | {"max_position_embeddings": 8}, "set data.max_length"),
    ],
)
def test_a_model_that_cannot_work_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        recipe_for(config).build()
