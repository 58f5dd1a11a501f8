"""One batch's figures, as a recipe evaluates them. `paceline.model.metrics.combine` adds them up."""

import math
from collections.abc import Container, Mapping
from typing import Any

import torch

from paceline.base.errors import InputError
from paceline.model.recipe import F1, Auc, Batch, Perplexity, Recipe
from paceline.wire.array import Array
from paceline.wire.messages.training import Figures

_OWN_FIGURES = {
    *("step", "epoch", "batches", "tokens", "seconds", "lr", "lr_factor", "gradient_norm", "loss_scale"),
    *("staleness", "discarded", "delta_norm", "seconds_behind"),
}


def weigh(recipe: Recipe, batch: Batch) -> float:
    weight = float(recipe.weight(batch))
    if not 0 <= weight < math.inf:
        raise ValueError(f"a batch's weight must be a count, not {weight}")
    return weight


@torch.no_grad()
def evaluate(recipe: Recipe, model: torch.nn.Module, batch: Batch) -> Figures:
    weight = weigh(recipe, batch)
    given = recipe.evaluate(model, batch) if weight else {"loss": 0.0}
    if not isinstance(given, Mapping) or isinstance(given.get("loss"), Auc | F1 | None):
        raise InputError(f"{type(recipe).__name__}.evaluate must return a dict with `loss` among its values")
    values = {name: _mean(name, value) for name, value in given.items() if not isinstance(value, Auc | F1)}
    return Figures(
        weight=weight,
        values=values,
        logarithms=tuple(name for name, value in given.items() if isinstance(value, Perplexity)),
        rankings={
            name: _above_labels(name, value) for name, value in given.items() if isinstance(value, Auc)
        },
        groups={
            name: Array.from_numpy(value.groups.flatten().long().cpu().numpy())
            for name, value in given.items()
            if isinstance(value, Auc) and value.groups is not None
        },
        predictions={
            name: _above_labels(name, value) for name, value in given.items() if isinstance(value, F1)
        },
    )


def checked_figures(logged: Mapping[str, Any], losses: Container[str]) -> dict[str, torch.Tensor]:
    """What a recipe has given to `log` for a training batch."""
    figures = {name: torch.as_tensor(value).detach() for name, value in logged.items()}
    for name, value in figures.items():
        if name in _OWN_FIGURES or name in losses or name.startswith(("validation_", "test_")):
            raise InputError(f"the recipe logs {name}, which the metrics have already; choose another name")
        if value.numel() != 1:
            raise InputError(
                f"the recipe logs {name} with the shape {list(value.shape)}; log the batch's mean"
            )
    return figures


def _mean(name: str, value: float | torch.Tensor | Perplexity) -> float:
    mean = value.loss if isinstance(value, Perplexity) else value
    if isinstance(mean, torch.Tensor) and mean.numel() != 1:
        raise InputError(f"evaluate gave {name} the shape {list(mean.shape)}; return the batch's mean")
    return float(mean)


def _above_labels(name: str, rows: Auc | F1) -> Array:
    """And above any weights."""
    scores, *others = (each.flatten() for each in rows if each is not None)
    for each in others:
        if len(scores) != len(each):
            raise InputError(
                f"evaluate gave {name} {len(scores)} scores for {len(each)} labels; give one each"
            )
    stacked = torch.stack([each.flatten().float() for each in rows[:3] if each is not None])
    return Array.from_numpy(stacked.detach().cpu().numpy())
