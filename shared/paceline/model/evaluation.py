"""One batch's figures, as a recipe evaluates them. `paceline.model.metrics.combine` adds them up."""

import math
from collections.abc import Mapping

import torch

from paceline.base.errors import InputError
from paceline.model.recipe import Auc, Batch, Perplexity, Recipe
from paceline.wire.array import Array
from paceline.wire.messages.training import Figures
from paceline.wire.tensors import to_array


def weigh(recipe: Recipe, batch: Batch) -> float:
    weight = float(recipe.weight(batch))
    if not 0 <= weight < math.inf:
        raise ValueError(f"a batch's weight must be a count, not {weight}")
    return weight


@torch.no_grad()
def evaluate(recipe: Recipe, model: torch.nn.Module, batch: Batch) -> Figures:
    weight = weigh(recipe, batch)
    given = recipe.evaluate(model, batch) if weight else {"loss": 0.0}
    if not isinstance(given, Mapping) or isinstance(given.get("loss"), Auc | None):
        raise InputError(f"{type(recipe).__name__}.evaluate must return a dict with `loss` among its values")
    values = {name: _mean(name, value) for name, value in given.items() if not isinstance(value, Auc)}
    return Figures(
        weight=weight,
        values=values,
        logarithms=tuple(name for name, value in given.items() if isinstance(value, Perplexity)),
        rankings={name: _ranking(name, value) for name, value in given.items() if isinstance(value, Auc)},
    )


def _mean(name: str, value: float | torch.Tensor | Perplexity) -> float:
    mean = value.loss if isinstance(value, Perplexity) else value
    if isinstance(mean, torch.Tensor) and mean.numel() != 1:
        raise InputError(f"evaluate gave {name} the shape {list(mean.shape)}; return the batch's mean")
    return float(mean)


def _ranking(name: str, auc: Auc) -> Array:
    scores, labels = (each.flatten().float() for each in auc)
    if len(scores) != len(labels):
        raise InputError(f"evaluate gave {name} {len(scores)} scores for {len(labels)} labels; give one each")
    return to_array(torch.stack([scores, labels]))
