"""`data.extra_columns`: columns that reach a batch beside those of its kind.

A number or a key keeps its column's name.
A text becomes ids under that name, and a mask under `NAME_mask`.
"""

from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.records import MISSING_WORDS, NOT_UTF8, Bad, is_null
from paceline.data.rows import NumpyBatch, Rows
from paceline.data.table.keys import key

if TYPE_CHECKING:
    from paceline.data.text.field_tokenizer import FieldTokenizer

PADDING_ID = "padding id"
"""Rows carry it, since whoever collates them needs no tokenizer."""


class ExtraColumns:
    def __init__(self, config: DataConfig) -> None:
        self._config, self._kinds = config, config.extra_columns or {}
        self.names = list(self._kinds)

    def pin(self) -> Json | None:
        return self._tokenizer.pin if "text" in self._kinds.values() else None

    def values(self, cells: Sequence[Any]) -> list[Any] | Bad:
        """Of one record."""
        values = [self._value(name, cell) for name, cell in zip(self.names, cells, strict=True)]
        return next((each for each in values if isinstance(each, Bad)), values)

    def added_to(self, rows: Rows, records: Sequence[Sequence[Any]]) -> Rows:
        """`records` has each row's `values`."""
        dense, ragged = dict(rows.dense), dict(rows.ragged)
        for index, (name, kind) in enumerate(self._kinds.items()):
            column = [record[index] for record in records]
            if kind == "text":
                ragged[f"extra:{name}"] = self._tokenizer.encode([[text] for text in column]).ids
                dense[PADDING_ID] = np.full(len(column), self._tokenizer.pad_id, np.uint32)
            else:
                dense[f"extra:{name}"] = np.array(column, np.float32 if kind == "float" else np.int64)
        return Rows(dense, ragged)

    def collate(self, rows: Rows) -> NumpyBatch:
        batch = {}
        for name, kind in self._kinds.items():
            if kind == "text":
                batch[name], batch[f"{name}_mask"] = rows.ragged[f"extra:{name}"].padded(
                    rows.dense[PADDING_ID][:1]
                )
            else:
                batch[name] = rows.dense[f"extra:{name}"].copy()
        return batch

    @cached_property
    def _tokenizer(self) -> "FieldTokenizer":
        from paceline.data.text.field_tokenizer import FieldTokenizer

        return FieldTokenizer(self._config)

    def _value(self, name: str, cell: Any) -> Any:
        kind = self._kinds[name]
        if isinstance(cell, Bad) or kind == "text":
            return text_cell(name, cell)
        if kind == "key":
            return (
                Bad(f"{name!r} holds several values")
                if isinstance(cell, list | dict)
                else key(self._config.key_column(name), cell)
            )
        text = "" if is_null(cell) else str(int(cell) if isinstance(cell, bool) else cell).strip()
        if text.lower() in MISSING_WORDS:
            return Bad(f"{name!r} is missing or null")
        try:
            number = Decimal(text.replace(self._config.decimal, "."))
            if kind == "int" and abs(number) < 2**63 and number == int(number):
                return int(number)
            if kind == "float" and abs(number) <= float(np.finfo(np.float32).max):
                return float(number)
        except (ArithmeticError, ValueError):
            pass
        return Bad(f"{name!r} holds {cell!r:.40}, not {'a whole number' if kind == 'int' else 'a number'}")


def text_cell(name: str | int, cell: Any) -> str | Bad:
    if isinstance(cell, str | Bad):
        return cell
    if is_null(cell):
        return Bad(f"{name!r} is missing or null")
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            return NOT_UTF8
    return (
        str(cell) if isinstance(cell, int | float) else Bad(f"{name!r} holds {type(cell).__name__}, not text")
    )
