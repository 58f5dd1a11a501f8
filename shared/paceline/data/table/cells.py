"""Makes table records of cells. Whatever can be wrong with a row is found here, in the loader.

A record is a list: any labels and weight, the numbers (NaN where missing), the single categories, and
the bags. A bag is a list of values, or a dict from each value to its weight. Each converter has a fast path
for a whole clean column, and otherwise goes cell by cell.
"""

import ast
import math
import re
import unicodedata
from collections.abc import Callable, Container, Iterable
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain, repeat
from operator import length_hint
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from paceline.config.data import DataConfig
from paceline.data.formats.base import Query
from paceline.data.records import MISSING_WORDS, Bad, Block, Cells, is_missing_label
from paceline.data.table.keys import spell

_LARGEST = float(np.finfo(np.float32).max)
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_DIGITS = re.compile(r"[-+0-9.,e]+").fullmatch

_FRACTION = re.compile(rb"-?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?").fullmatch
_NUMPY_NUMBERS = re.compile(r"\s*\[([-+0-9.e\s]+)\]\s*").fullmatch
_CELL_BYTES = 8
_LONG_VALUE = 128

_Convert = Callable[[list[Any]], list[Any]]


class _BadCell(Exception):
    """Its message goes on from "column 'x' "."""


class RecordMaker:
    def __init__(self, config: DataConfig, rules: int) -> None:
        self._config = config
        self._is_strict = rules > 1
        self._missing = {word for word in MISSING_WORDS if self._is_strict or word != "?"}
        self._spell = partial(spell_label, decimal=config.decimal if self._is_strict else None)
        self._negative = set(map(self._spell, config.negative or ()))
        self._positive = None if config.positive is None else set(map(self._spell, config.positive))
        self._each_label = _CachedConverter(self._label)
        converters: list[tuple[str | int, Callable[[str | int, list[Any]], list[Any]]]] = [
            *((column, self._labels) for column in config.label_columns),
            *([] if config.weight_column is None else [(config.weight_column, partial(_each, self._weight))]),
            *((column, self._numbers) for column in config.numeric),
            *((column, self._categories) for column in config.single_valued),
            *((column, _CachedConverter(self._bag)) for column in config.multi_valued),
        ]
        self.columns = [column for column, _ in converters]
        self._converters: list[_Convert] = [partial(convert, column) for column, convert in converters]

    def make(self, cells: Cells, query: Query) -> Block:
        columns = [convert(column) for convert, column in zip(self._converters, cells.columns, strict=True)]
        records: list[Any] = list(map(list, zip(*columns, strict=True)))
        for column in reversed(columns):  # So that a row's first bad cell gives the reason.
            if Bad in set(map(type, column)):
                records = [c if type(c) is Bad else record for c, record in zip(column, records, strict=True)]
        sizes = self._sizes(columns)
        for index in np.flatnonzero(sizes > query.record_limit).tolist():
            records[index], sizes[index] = query.too_large, 1
        return Block(cells.places, records, sizes)

    def _sizes(self, columns: list[list[Any]]) -> NDArray[np.int64]:
        """A short value counts as a cell however it is spelt, so that chunks end alike in every format."""
        first_bag = len(columns) - len(self._config.multi_valued)
        sizes = np.full(len(columns[0]), _CELL_BYTES * len(columns), np.int64)
        for column in columns[first_bag - len(self._config.single_valued) : first_bag]:
            if _has_long(column):
                sizes += [_long_bytes([cell]) for cell in column]
        for column in columns[first_bag:]:
            bags = [() if type(bag) is Bad else bag for bag in column]
            sizes += _CELL_BYTES * np.fromiter(map(len, bags), np.int64, len(bags))
            if _has_long(chain.from_iterable(bags)):
                sizes += list(map(_long_bytes, bags))
        return sizes

    def _labels(self, column: str | int, cells: list[Any]) -> list[Any]:
        numbers = None if self._positive is not None else self._clean_numbers(cells)
        if numbers is not None and not math.isnan(sum(numbers)):
            return numbers
        return self._each_label(column, cells)

    def _label(self, cell: Any) -> float:
        if self._positive is not None:
            return self._class_of(_single(cell), self._positive)
        try:
            number = self._number(cell)
        except _BadCell as error:
            raise _BadCell(f"{error}; if it is a word, list those that mean 1 in `positive`") from None
        if math.isnan(number):
            raise _BadCell("is empty, and it is the label")
        return number

    def _weight(self, cell: Any) -> float:
        if not (weight := self._number(cell)) >= 0:
            raise _BadCell(f"holds {cell!r:.40}, and a weight is a number from 0 up")
        return weight

    def _class_of(self, cell: str | bytes | None, positive: Container[bytes]) -> float:
        text = self._spell(cell)
        if text in positive or text in self._negative:
            return float(text in positive)
        if not text or (self._is_strict and is_missing_label(spell(cell).decode(errors="replace"))):
            advice = "; if that is a class, list it in `negative`" if text else ""
            raise _BadCell(f"is empty, and it is the label{advice}")
        if self._negative or (self._is_strict and spell_label(text.strip(b".'\""), ",") in positive):
            raise _BadCell(f"holds {cell!r:.40}; list that label in `positive` or in `negative`")
        return 0.0

    def _numbers(self, column: str | int, cells: list[Any]) -> list[Any]:
        return self._clean_numbers(cells) or _each(self._number, column, cells)

    def _clean_numbers(self, cells: list[Any]) -> list[float] | None:
        types = set(map(type, cells)) - {type(None)}
        if types == {str} and None not in cells:
            text = "".join(cells)
            if "_" in text or (self._config.decimal == "," and "." in text):
                return None
        elif not types <= {int, float}:
            return None
        try:
            numbers = [math.nan if cell is None or cell == "" else float(cell) for cell in cells]
        except (ValueError, OverflowError):
            return None
        return None if (np.abs(numbers) > _LARGEST).any() else numbers

    def _number(self, cell: Any) -> float:
        if cell is None:
            return math.nan
        if isinstance(cell, str | bytes):
            number = self._parse(_as_text(cell))
        elif isinstance(cell, int | float | Decimal):
            number = cell  # type: ignore[assignment]
        else:
            raise _BadCell(f"holds {type(cell).__name__}, not a number")
        if number == number and abs(number) > _LARGEST:  # math.isnan fails on a large integer.
            raise _BadCell(f"holds {cell!r:.40}, which is beyond the range of float32")
        return float(number)

    def _parse(self, cell: str) -> float:
        text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
        if text in self._missing:
            return math.nan
        if text in _TRUTHS:
            return _TRUTHS[text]
        decimal, other = (",", ".") if self._config.decimal == "," else (".", ",")
        if other in text and _DIGITS(text):
            raise _BadCell(
                f'holds {cell!r:.40}; if "{other}" starts its fraction, set decimal = "{other}", and if it '
                "groups digits, save the file without it"
            )
        try:
            return float(text.replace(decimal, ".").replace("_", "?"))
        except ValueError:
            raise _BadCell(f"holds {cell!r:.40}, not a number") from None

    def _categories(self, column: str | int, cells: list[Any]) -> list[Any]:
        return cells if set(map(type, cells)) <= {str, type(None)} else _each(_single, column, cells)

    def _bag(self, cell: Any) -> list[Any] | dict[str, float]:
        if isinstance(cell, str | bytes):
            cell = _as_text(cell)
            if not cell.lstrip().startswith(("[", "{")) or (parsed := _embedded(cell)) is None:
                return [value for value in cell.split(self._config.separator) if value.strip()]
            cell = parsed
        if isinstance(cell, list) and cell and isinstance(cell[0], tuple):  # A Parquet map.
            cell = dict(cell)
        if isinstance(cell, dict):
            return self._weighted(cell)
        return [value for value in map(_single, cell if isinstance(cell, list) else [cell]) if spell(value)]

    def _weighted(self, cell: dict[Any, Any]) -> dict[str, float]:
        is_plain = set(map(type, cell)) <= {str} and set(map(type, cell.values())) <= {float}
        if is_plain and sum(map(abs, cell.values())) <= _LARGEST:
            return cell
        weights = ((spell(_single(value)), self._number(weight)) for value, weight in cell.items())
        return {_as_text(value): weight for value, weight in weights if not math.isnan(weight)}


class _CachedConverter:
    """`_each` for cells that repeat. Records share the results, which also spares the garbage collector."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        self._convert_text = lru_cache(4096)(lambda column, cell: _each(convert, column, [cell])[0])

    def __call__(self, column: str | int, cells: list[Any]) -> list[Any]:
        if set(map(type, cells)) == {str} and max(map(len, cells)) <= _LONG_VALUE:
            return list(map(self._convert_text, repeat(column), cells))
        return _each(self._convert, column, cells)

    def __reduce__(self) -> tuple[Any, ...]:
        return _CachedConverter, (self._convert,)  # A DataLoader's worker starts with an empty cache.


def _each(convert: Callable[[Any], Any], column: str | int, cells: list[Any]) -> list[Any]:
    converted = []
    for cell in cells:
        try:
            converted.append(cell if type(cell) is Bad else convert(cell))
        except _BadCell as error:
            converted.append(Bad(f"column {column!r} {error}"))
    return converted


def spell_label(label: Any, decimal: str | None) -> bytes:
    """With a `decimal` sign, a number has one spelling, so that 1e0 is 1."""
    text = spell(spell(label).lower().removeprefix(b"+"))
    if decimal and _FRACTION(number := text.replace(decimal.encode(), b".")):
        return spell(float(number))
    return text


def _as_text(cell: str | bytes) -> str:
    try:
        return cell if isinstance(cell, str) else cell.decode()
    except UnicodeDecodeError:
        raise _BadCell("is not UTF-8") from None


def _has_long(values: Iterable[Any]) -> bool:
    return max(map(length_hint, values), default=0) > _LONG_VALUE


def _long_bytes(values: Iterable[Any]) -> int:
    return sum(length for length in map(length_hint, values) if length > _LONG_VALUE)


def _single(cell: Any) -> str | bytes | None:
    """As a value that a message carries, with the same key."""
    if cell is None or isinstance(cell, str | bytes):
        return cell
    if type(cell) is int:
        return str(cell)
    try:
        return spell(cell).decode()
    except TypeError:
        advice = "; if it has several values, list it in multi_valued" * isinstance(cell, list | dict)
        raise _BadCell(f"holds {type(cell).__name__}, not a single value{advice}") from None


def _embedded(cell: str) -> Any:
    """A list or dict that a CSV cell holds as JSON, or as pandas writes it. None if it is neither."""
    try:
        return orjson.loads(cell)
    except orjson.JSONDecodeError:
        if numbers := _NUMPY_NUMBERS(cell):
            return [number.removesuffix(".") for number in numbers[1].split()]
    try:
        # NumPy writes ['a' 'b'], which Python would read as one string.
        parsed = ast.literal_eval(cell.strip().replace("' '", "', '").replace("'\n '", "', '"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return parsed if isinstance(parsed, list | dict) else None
