"""Turns a chunk of table records into rows: floats, and a key for each category. See `cells` for a record.

The rows hold `labels`, `numeric` (NaN where missing), `keys`, and `bag_sizes`, which says how a row's
`bag_keys` and `bag_weights` divide among its bags.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.extra_columns import ExtraColumns
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import NumpyArray, Ragged, Rows, offsets_of, ranges
from paceline.data.table.keys import keys_of


class TableEncoder:
    def __init__(self, config: DataConfig) -> None:
        self._config, self._extra = config, ExtraColumns(config)
        self._single = config.single_valued
        self._width = (
            len(config.target_columns) + len(config.numeric) + len(self._single) + len(config.multi_valued)
        )
        self._width += len(self._extra.names)

    def encode(self, chunk: Chunk) -> tuple[Rows, RecordCounts]:
        count = len(chunk.records)
        if set(map(len, chunk.records)) - {self._width}:
            raise InputError(
                f"a table's record is a list of {self._width} cells: the label, then those of numeric, "
                "categorical, multi_valued and extra_columns"
            )
        columns = iter(list(zip(*chunk.records, strict=True)) or [()] * self._width)
        dense = {}
        if labels := [next(columns) for _ in self._config.label_columns]:
            dense["labels"] = (
                _side_by_side(labels, count, np.float32) if labels[1:] else np.array(labels[0], np.float32)
            )
        if self._config.weight_column is not None:
            dense["weights"] = np.array(next(columns), np.float32)
        numbers = _side_by_side([next(columns) for _ in self._config.numeric], count, np.float64)
        if self._config.numeric_transform == "log1p":
            numbers = np.sign(numbers) * np.log1p(np.abs(numbers))
        dense["numeric"] = numbers.astype(np.float32)
        dense["keys"] = _side_by_side(
            [_keys(self._config.key_column(name), next(columns)) for name in self._single], count, np.int64
        )
        dense["bag_sizes"], ragged = self._bags([next(columns) for _ in self._config.multi_valued], count)
        return self._extra.added_to(Rows(dense, ragged), list(zip(*columns, strict=True))), RecordCounts()

    def _bags(self, columns: list[Sequence[Any]], count: int) -> tuple[NumpyArray, dict[str, Ragged]]:
        sizes = _side_by_side([list(map(len, bags)) for bags in columns], count, np.int64)
        offsets = offsets_of(sizes.reshape(-1))
        starts = offsets[:-1].reshape(sizes.shape)
        keys, weights = np.empty(offsets[-1], np.int64), np.ones(offsets[-1], np.float32)
        for index, (name, bags) in enumerate(zip(self._config.multi_valued, columns, strict=True)):
            slots = ranges(starts[:, index], sizes[:, index])
            keys[slots] = _keys(self._config.key_column(name), list(chain.from_iterable(bags)))
            if dict in set(map(type, bags)):
                given = (bag.values() if type(bag) is dict else [1.0] * len(bag) for bag in bags)
                weights[slots] = list(chain.from_iterable(given))
        by_row = offsets_of(sizes.sum(axis=1))
        ragged = {"bag_keys": Ragged(keys, by_row), "bag_weights": Ragged(weights, by_row)}
        return sizes.astype(np.int32), ragged


def _side_by_side(columns: list[Any], count: int, dtype: type) -> NumpyArray:
    return np.ascontiguousarray(np.array(columns, dtype).reshape(len(columns), count).T)


def _keys(column: str | int, values: Sequence[Any]) -> NumpyArray:
    """Categories repeat, so each distinct one is hashed once."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return keys_of(column, numbers)[np.fromiter(map(numbers.__getitem__, values), np.intp, len(values))]
