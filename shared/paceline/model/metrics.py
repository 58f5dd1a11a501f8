"""What batches come to: each one's figures, and those of a step or a whole split. It needs no torch.

Sums are exact until their last rounding, so no result depends on the order of the batches.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.base.events import warn
from paceline.wire.messages.training import Figures

Combined = dict[str, float | None]

_LARGEST_EXPONENT = 700.0


def combine(batches: Sequence[Figures], subject: str = "the batches") -> Combined:
    """Each value's mean by weight, over the batches that have targets and a finite one, and each AUC.

    A figure that cannot be computed is None, and the log says why.
    """
    counted = [batch for batch in batches if batch.weight]
    combined: Combined = {}
    for name in sorted({name for batch in counted for name in batch.values}):
        given = [each for each in counted if name in each.values]
        having = [each for each in given if math.isfinite(each.values[name])]
        is_logarithm = name in given[0].logarithms
        if not having or (len(having) < len(given) and (name == "loss" or is_logarithm)):
            combined[name] = _unknown(
                name, subject, f"it is not finite in {len(given) - len(having)} batches"
            )
            continue
        total = exact_sum(each.weight for each in having)
        mean = exact_sum(each.values[name] * each.weight for each in having) / total
        combined[name] = math.exp(min(mean, _LARGEST_EXPONENT)) if is_logarithm else mean
    for name in sorted({name for batch in batches for name in batch.rankings}):
        parts = [each.rankings[name].to_numpy() for each in batches if name in each.rankings]
        scores, labels, *weights = np.concatenate(parts, axis=1)
        groups = [each.groups[name].to_numpy() for each in batches if name in each.groups]
        is_positive = labels > 0.5
        if np.isnan(scores).any():
            combined[name] = _unknown(name, subject, "some scores are NaN")
        elif is_positive.all() or not is_positive.any():
            missing = "negative" if is_positive.any() else "positive"
            combined[name] = _unknown(name, subject, f"none of its {len(labels):,} rows is {missing}")
        elif weights or groups:
            by_group = np.concatenate(groups) if groups else np.zeros(len(scores), np.int64)
            found = weighted_auc(
                scores, is_positive, weights[0] if weights else np.ones_like(scores), by_group
            )
            combined[name] = (
                found if found is not None else _unknown(name, subject, "no group has both labels")
            )
        else:
            combined[name] = _auc(scores[is_positive], np.sort(scores[~is_positive]))
    for name in sorted({name for batch in batches for name in batch.predictions}):
        parts = [each.predictions[name].to_numpy() for each in batches if name in each.predictions]
        combined[name] = _macro_f1(np.concatenate(parts, axis=1))
    return combined


def combine_sources(batches: Mapping[str | None, Sequence[Figures]], subject: str) -> Combined:
    """Those of all together, and then those of each source that has a name, as `NAME/loss`."""
    combined = combine([batch for own in batches.values() for batch in own], subject)
    for source in filter(None, batches):
        own = combine(batches[source], f"{subject} of {source}")
        combined |= {f"{source}/{name}": value for name, value in own.items()}
    return combined


def spell_figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.4f}"


def _unknown(name: str, subject: str, reason: str) -> float | None:
    warn(f"{name} cannot be computed for {subject}: {reason}")
    return None


def exact_sum(values: Iterable[float]) -> float:
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):
        return math.nan


def _auc(positives: NDArray[np.float32], negatives: NDArray[np.float32]) -> float:
    """The chance that a positive scores above one of the sorted negatives. A tie counts half."""
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return int(beaten.sum()) / (2 * len(positives) * len(negatives))


def weighted_auc(
    scores: NDArray[np.float32],
    is_positive: NDArray[np.bool_],
    weights: NDArray[np.float32],
    groups: NDArray[np.int64],
) -> float | None:
    """The mean of the AUCs of the groups that have both labels, by their weights."""
    order = np.lexsort((weights, is_positive, scores, groups))
    scores, is_positive, groups, weight = (
        scores[order],
        is_positive[order],
        groups[order],
        weights[order].astype(float),
    )
    starts_group = np.r_[True, groups[1:] != groups[:-1]]
    ties = np.flatnonzero(starts_group | np.r_[True, scores[1:] != scores[:-1]])
    positive, negative = (np.add.reduceat(weight * each, ties) for each in (is_positive, ~is_positive))
    firsts, before = np.flatnonzero(starts_group[ties]), negative.cumsum() - negative
    beaten = before - before[firsts][starts_group[ties].cumsum() - 1] + negative / 2
    won, positives, negatives = (
        np.add.reduceat(each, firsts) for each in (positive * beaten, positive, negative)
    )
    if not (has_both := positives * negatives > 0).any():
        return None
    return float(
        np.average(
            won[has_both] / (positives * negatives)[has_both], weights=(positives + negatives)[has_both]
        )
    )


def _macro_f1(rows: NDArray[np.float32]) -> float:
    """The mean over the classes that are among the predictions, in the first row, or the labels."""
    classes, counts = np.unique(rows, return_counts=True)
    right = np.bincount(classes.searchsorted(rows[0, rows[0] == rows[1]]), minlength=len(classes))
    return exact_sum((2 * right / counts).tolist()) / len(classes)


def finite_or_none(means: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in means.items()}
