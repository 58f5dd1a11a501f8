import copy

import pytest
import torch

import paceline
from paceline.model.sparse_tables import JobTables


@pytest.mark.parametrize(("rule", "decay"), [("sgd", 0.1), ("sum", None)])
def test_another_rule_keeps_the_recipes_settings_that_it_takes(rule, decay):
    defaults = {"dim": 2, "optimizer": "adam", "betas": [0.5, 0.5], "weight_decay": 0.1}
    config = JobTables({"t": {"optimizer": rule}}, {"t": defaults}, 0).config("t")
    assert (config.optimizer, config.weight_decay, config.betas) == (rule, decay, None)


def test_a_copy_joins_the_step_unless_it_is_frozen():
    tables = JobTables({"t": {"dim": 2}}, {}, 0)
    twin = copy.deepcopy(paceline.Embedding(tables, "t"))
    tables.open(lambda name, keys, training, out: out.fill(1))
    twin(torch.tensor([3, 3])).sum().backward()
    assert tables.gradients()["t"].values.tolist() == [[2, 2]]
    assert not twin.requires_grad_(False)(torch.tensor([3])).requires_grad
