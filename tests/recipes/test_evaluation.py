import math
from types import SimpleNamespace

import pytest
import torch

from paceline import Auc, InputError
from paceline.model.evaluation import evaluate
from paceline.model.metrics import combine


def figures_of(given):
    return evaluate(SimpleNamespace(weight=lambda _: 2, evaluate=lambda *_: given), None, {})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.tensor(1.0), "a dict with `loss`"),
        ({"accuracy": 1.0}, "a dict with `loss`"),
        ({"loss": 1.0, "accuracy": torch.ones(2)}, r"accuracy the shape \[2\]"),
        ({"loss": 1.0, "auc": Auc(torch.ones(2, 2), torch.ones(2))}, "4 scores for 2 labels"),
    ],
)
def test_a_wrong_result_is_named(given, message):
    with pytest.raises(InputError, match=message):
        figures_of(given)


def test_a_loss_that_is_not_finite_in_one_batch_is_unknown_for_all(caplog):
    assert combine([figures_of({"loss": loss}) for loss in (1.0, math.nan, 3.0)]) == {"loss": None}
    assert "loss cannot be computed" in caplog.text


@pytest.mark.parametrize(
    ("scores", "labels", "reason"),
    [
        ([0.1, 0.9], [0, 0], "none of its 2 rows is positive"),
        ([0.1, 0.9], [1, 1], "none of its 2 rows is negative"),
        ([0.1, math.nan], [0, 1], "some scores are NaN"),
    ],
)
def test_an_auc_that_cannot_be_computed_is_unknown_with_its_reason(caplog, scores, labels, reason):
    figures = figures_of({"loss": 1.0, "auc": Auc(torch.tensor(scores), torch.tensor(labels))})
    assert combine([figures]) == {"loss": 1.0, "auc": None}
    assert reason in caplog.text
