"""Each rule against torch.optim, with every key as a parameter of its own."""

from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.base.errors import InputError
from paceline.config.table import TableConfig
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.table import SparseTable
from paceline.tables.sparse.update_rule import Rules

MOMENTUM = f"{Path(__file__).with_name('rules.py')}:Momentum"
KEYS = np.array([0, 1, 7, 2**32, 2**63, 2**64 - 1], np.uint64)


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps=1e-10, initial_accumulator_value=0.0):
        super().__init__(parameters, {"lr": lr})
        self.eps, self.first = eps, initial_accumulator_value

    def step(self):
        for row in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            total = self.state[row]["sum"] = self.state[row].get("sum", self.first) + row.grad.square().mean()
            row -= self.param_groups[0]["lr"] * row.grad / (total.sqrt() + self.eps)


@pytest.mark.parametrize("bounds", [None, (-0.1, 0.2)])
@pytest.mark.parametrize(
    ("rule", "settings", "reference"),
    [
        ("sgd", {}, torch.optim.SGD),
        ("sgd", {"weight_decay": 0.1}, torch.optim.SGD),
        ("adagrad", {}, torch.optim.Adagrad),
        ("adagrad", {"eps": 0.1, "initial_accumulator_value": 3.0, "weight_decay": 0.1}, torch.optim.Adagrad),
        ("rowwise_adagrad", {}, RowwiseAdagrad),
        ("rowwise_adagrad", {"eps": 0.1, "initial_accumulator_value": 3.0}, RowwiseAdagrad),
        ("adam", {}, torch.optim.Adam),
        ("adam", {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}, torch.optim.Adam),
        ("sum", {}, lambda rows, lr: torch.optim.SGD(rows, lr=1, maximize=True)),
        (MOMENTUM, {}, lambda rows, lr: torch.optim.SGD(rows, lr=lr, momentum=0.9)),
    ],
)
def test_a_rule_matches_torch_on_repeated_keys(rule, settings, reference, bounds):
    config = TableConfig(
        dim=19, optimizer=rule, lr=0.03, init="normal", init_scale=0.1, bounds=bounds, **settings
    )
    table, rng = SparseTable("t", config, rules=Rules([MOMENTUM])), np.random.default_rng(0)
    rows = list(torch.from_numpy(table.pull(KEYS, "initial")).clone())
    optimizer = reference(rows, lr=0.03, **settings)
    for step in range(30):
        picks, gradients = rng.integers(len(KEYS), size=8), rng.normal(size=(8, 19)).astype(np.float32)
        factor = 1 if rule == "sum" or step % 3 else 0.5
        table.push(RowGradients.of(KEYS[picks], gradients), lr_factor=factor)
        for number, row in enumerate(rows):
            row.grad = torch.from_numpy(gradients[picks == number].sum(0)) if number in picks else None
        optimizer.param_groups[0]["lr"] *= factor
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= factor
        for row in rows if bounds else ():
            row.clamp_(*bounds)
    np.testing.assert_allclose(table.pull(KEYS, "zeros"), torch.stack(rows), rtol=1e-4, atol=1e-5)


def test_a_server_runs_only_the_rules_that_it_was_started_with():
    with pytest.raises(InputError, match=r"start it with --rule rules\.py:Momentum"):
        SparseTable("t", TableConfig(dim=2, optimizer=MOMENTUM))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adagard"}, "Did you mean 'adagrad'"),
        ({"optimizer": "sgd", "betas": (0.9, 0.9)}, "sgd takes no betas"),
        ({"bounds": (1, -1)}, "lowest, highest"),
        ({"admission": 2.5}, "whole count"),
        ({"max_rows": 100}, "at least 256"),
        ({"max_row": 1000}, "Did you mean 'max_rows'"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(InputError, match=message):
        TableConfig.parse({"dim": 4, **settings})
