"""What batches come to: each one's figures, and those of a step or a whole split. It needs no torch.

Sums are exact until their last rounding, so no result depends on the order of the batches.
"""

import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.wire.messages.training import Figures

log = logging.getLogger(__name__)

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
        scores, labels = np.concatenate(parts, axis=1)
        is_positive = labels > 0.5
        if np.isnan(scores).any():
            combined[name] = _unknown(name, subject, "some scores are NaN")
        elif is_positive.all() or not is_positive.any():
            missing = "negative" if is_positive.any() else "positive"
            combined[name] = _unknown(name, subject, f"none of its {len(labels):,} rows is {missing}")
        else:
            combined[name] = _auc(scores[is_positive], np.sort(scores[~is_positive]))
    return combined


def spell_figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.4f}"


def _unknown(name: str, subject: str, reason: str) -> float | None:
    log.warning("%s cannot be computed for %s: %s", name, subject, reason)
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
