"""What `paceline-loader inspect` says about a table: a line for each column, and the first rows."""

import numpy as np

from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.rows import NumpyArray, NumpyBatch, Rows
from paceline.data.table.keys import key

_ROWS_SHOWN = 8
_VALUES_SHOWN = 6
_DISTINCT_COUNTED = 1_000_000


class TableMeasurer:
    """Its memory does not grow with the rows: distinct values are counted only up to a limit."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._rows = 0
        self._labels, self._numeric = (
            [_Numbers() for _ in config.label_columns],
            [_Numbers() for _ in config.numeric],
        )
        self._single = [_ValueCounts() for _ in config.single_valued]
        self._bags = [_ValueCounts() for _ in config.multi_valued]

    def add(self, chunk: Chunk, rows: Rows) -> None:
        self._rows += len(rows)
        for index, numbers in enumerate(self._labels):
            numbers.add(rows.dense["labels"].reshape(-1, len(self._labels))[:, index])
        for numbers, column in zip(self._numeric, rows.dense["numeric"].T, strict=True):
            numbers.add(column)
        names = self._config.single_valued
        for values, name, keys in zip(self._single, names, rows.dense["keys"].T, strict=True):
            present = keys != key(self._config.key_column(name), None)
            values.add(keys[present], int(present.sum()))
        sizes = rows.dense["bag_sizes"]
        owners = np.repeat(np.indices(sizes.shape)[1].reshape(-1), sizes.reshape(-1))
        for index, values in enumerate(self._bags):
            values.add(rows.ragged["bag_keys"].values[owners == index], int((sizes[:, index] > 0).sum()))

    def facts(self) -> dict[str, str]:
        config, rows = self._config, self._rows
        if not rows:
            return {}
        facts = {
            f"label {name}": each.describe(rows)
            for name, each in zip(config.label_columns, self._labels, strict=True)
        }
        after = " (after log1p)" if config.numeric_transform == "log1p" else ""
        for name, numbers in zip(config.numeric, self._numeric, strict=True):
            facts[f"numeric {name}"] = numbers.describe(rows) + after
        for name, values in zip(config.single_valued, self._single, strict=True):
            facts[f"categorical {name}"] = values.describe(rows)
        for name, values in zip(config.multi_valued, self._bags, strict=True):
            facts[f"multi-valued {name}"] = f"{values.describe(rows)}; {values.count / rows:.1f} to a row"
        return facts


class _Numbers:
    def __init__(self) -> None:
        self._count, self._sum, self._least, self._most = 0, 0.0, np.inf, -np.inf

    def add(self, numbers: NumpyArray) -> None:
        present = numbers[~np.isnan(numbers)].astype(np.float64)
        self._count, self._sum = self._count + len(present), self._sum + present.sum()
        self._least, self._most = present.min(initial=self._least), present.max(initial=self._most)

    def describe(self, rows: int) -> str:
        if not self._count:
            return "always missing"
        mean, missing = self._sum / self._count, 1 - self._count / rows
        return f"{missing:.1%} missing; {self._least:.4g} to {self._most:.4g}, mean {mean:.4g}"


class _ValueCounts:
    def __init__(self) -> None:
        self.count = self._rows_with_any = 0
        self._distinct: NumpyArray = np.zeros(0, np.int64)

    def add(self, keys: NumpyArray, rows_with_any: int) -> None:
        self.count += len(keys)
        self._rows_with_any += rows_with_any
        if len(self._distinct) < _DISTINCT_COUNTED:
            self._distinct = np.union1d(self._distinct, keys)

    def describe(self, rows: int) -> str:
        over = "at least " if len(self._distinct) >= _DISTINCT_COUNTED else ""
        return f"{1 - self._rows_with_any / rows:.1%} missing; {over}{len(self._distinct):,} distinct values"


def describe_rows(config: DataConfig, batch: NumpyBatch) -> str:
    count, width = batch["bag_offsets"].shape
    bags = np.split(batch["bag_keys"], batch["bag_offsets"].reshape(-1)[1:])
    numeric, absent, lines = batch["numeric"], batch["missing"], []
    for row in range(min(count, _ROWS_SHOWN)):
        cells = [
            f"{name}={batch['labels'][row].reshape(-1)[at]:.4g}"
            for at, name in enumerate(config.label_columns)
        ]
        for name, number, missing in zip(config.numeric, numeric[row], absent[row], strict=True):
            cells.append(f"{name}=missing" if missing else f"{name}={number:.4g}")
        cells += [f"{name}={k}" for name, k in zip(config.single_valued, batch["keys"][row], strict=True)]
        for name, bag in zip(config.multi_valued, bags[row * width :], strict=False):
            shown = [*map(str, bag[:_VALUES_SHOWN]), *["…"] * (len(bag) > _VALUES_SHOWN)]
            cells.append(f"{name}=[{', '.join(shown)}]")
        lines.append("  ".join(cells))
    return "\n".join(lines + [f"and {count - _ROWS_SHOWN:,} more rows"] * (count > _ROWS_SHOWN))
