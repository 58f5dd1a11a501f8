"""Gradients for a table's rows, with the shows and clicks that they stand for."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import InputError
from paceline.config.table import PARTITIONS
from paceline.tables.sparse.keys import Floats, Indices, Keys, partitions_of


class RowGradients(NamedTuple):
    """Each array is contiguous, with an entry for each key. A key may come more than once."""

    keys: Keys
    values: Floats
    shows: Floats
    clicks: Floats

    @classmethod
    def of(
        cls, keys: Keys, values: Floats, shows: Floats | None = None, clicks: Floats | None = None
    ) -> Self:
        """By default each entry is one show, and no click."""
        shows = np.ones(len(keys), np.float32) if shows is None else shows
        return cls(keys, values, shows, np.zeros(len(keys), np.float32) if clicks is None else clicks)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, places: Indices | slice) -> Self:
        return type(self)(*(array[places] for array in self))  # type: ignore[arg-type]

    def times(self, factor: float) -> Self:
        return self if factor == 1 else self._replace(values=self.values * np.float32(factor))

    def squares(self) -> NDArray[np.float64]:
        """The sum of squares in each partition, taken in order."""
        by_row = np.square(self.values, dtype=np.float64).sum(axis=1)
        return np.bincount(partitions_of(self.keys), by_row, PARTITIONS).astype(np.float64)


def summed(gradients: RowGradients) -> RowGradients:
    """With each key once. It is slower than `merging.merge`, but needs no import of numba."""
    keys, places = np.unique(gradients.keys, return_inverse=True)

    def add_up(entries: Floats) -> Floats:
        width = entries[0].size
        cells = (places[:, None] * width + np.arange(width)).reshape(-1)
        sums = np.zeros((len(keys), *entries.shape[1:]), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(sums.reshape(-1), cells, entries.reshape(-1))  # It is quick only in one dimension.
        return sums

    return gradients if len(keys) == len(places) else RowGradients(keys, *map(add_up, gradients[1:]))


def is_moderate(values: Floats) -> bool:
    """Whether all are finite, and too small for any sum of them to overflow. It takes one pass."""
    with np.errstate(all="ignore"):
        return bool(np.vdot(values, values) < np.inf)


def check_finite(values: Floats, what: str) -> None:
    if not (is_moderate(values) or np.isfinite(values).all()):
        raise InputError(f"{what} is not finite, so nothing was pushed")
