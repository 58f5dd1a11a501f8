"""The size of a gradient, where a trainer must know it."""

import math
from collections.abc import Mapping, Sequence

import torch

from paceline.tables.sparse.gradients import RowGradients


def gradient_norm(dense: Sequence[torch.Tensor], rows: Mapping[str, RowGradients]) -> float:
    square = float(torch.nn.utils.get_total_norm(dense)) ** 2
    for gradients in rows.values():
        from paceline.tables.sparse.merging import merge  # numba takes a second that most jobs can save.

        square += float(merge(gradients).squares().sum())
    return math.sqrt(square)
