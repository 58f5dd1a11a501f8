"""Which split a record belongs to by a column of its own, which holds a name, a number or a time."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from paceline.base.errors import InputError
from paceline.config.data_source import HELD_OUT, SourceConfig, Split
from paceline.data.formats.base import Query, find_column
from paceline.data.records import Bad, is_null
from paceline.data.splits.names import hinted_split, is_split_name

_USUAL_NAME = re.compile(
    r"(data(set)?[-_ ]?)?(split|set|subset|partition|usage|fold|phase)([-_ ]?(name|type))?"
)
_split_named = lru_cache(256)(hinted_split)
_Value = Decimal | datetime


def usual_split_columns(query: Query, names: Sequence[str]) -> list[str]:
    """Those that may name splits, and that the settings have no other use for."""
    used = {find_column(wanted, names) for wanted in query.columns}
    return [
        name
        for at, name in enumerate(names)
        if at not in used and _USUAL_NAME.fullmatch(name.strip().lower())
    ]


def names_splits(column: str | int, cells: list[Any]) -> bool:
    """Blank cells say nothing against it. A column that is not called a split may be of topics."""
    words = [
        str(cell) for cell in cells if not (is_null(cell) or isinstance(cell, Bad)) and str(cell).strip()
    ]
    is_name = _split_named if "split" in str(column).lower() else is_split_name
    return 2 * sum(bool(is_name(word)) for word in words) >= len(words)


def splits_of(cells: list[Any], query: Query) -> list[Split | Bad | None]:
    """None for a record that belongs to no split that the job reads."""
    source = query.source
    if source.validation_from is not None or source.test_from is not None:
        return _by_bounds(cells, source, query.config.decimal)
    splits: tuple[Split, ...] = ("train", *HELD_OUT) if source.has_split_column else ()
    given = zip(splits, (source.split, source.validation_split, source.test_split), strict=False)
    named = {name.strip().casefold(): split for split, name in given if name}

    def split_of(cell: Any) -> Split | Bad | None:
        if isinstance(cell, Bad):
            return cell
        word = str(cell).strip()
        is_left_out = "train" in named.values() or _split_named(word) in HELD_OUT
        return named.get(word.casefold(), None if is_left_out else "train")

    return list(map(split_of, cells))


def _by_bounds(cells: list[Any], source: SourceConfig, decimal: str) -> list[Split | Bad | None]:
    given = {split: bound for split in HELD_OUT if (bound := getattr(source, f"{split}_from")) is not None}
    bounds: dict[Split, Any] = {split: _value(bound, ".") for split, bound in given.items()}
    kind = type(next(iter(bounds.values())))
    if None in bounds.values() or len(set(map(type, bounds.values()))) > 1:
        raise InputError("validation_from and test_from are both numbers, or both times such as 2024-03-01")
    if len(bounds) > 1 and bounds["validation"] >= bounds["test"]:
        raise InputError("validation_from must come before test_from")

    def split_of(cell: Any) -> Split | Bad:
        if isinstance(cell, Bad):
            return cell
        if type(value := _value(cell, decimal)) is not kind:
            wanted = "a number" if kind is Decimal else "a time such as 2024-03-01 12:00"
            return Bad(f"column {source.split_column!r} holds {cell!r:.40}, not {wanted}")
        return next((split for split in reversed(bounds) if value >= bounds[split]), "train")

    return list(map(split_of, cells))


def _value(cell: Any, decimal: str) -> _Value | None:
    """A time with no zone is in UTC."""
    text = str(cell).strip()
    with suppress(ArithmeticError):
        return number if (number := Decimal(text.replace(decimal, "."))).is_finite() else None
    with suppress(ValueError):
        return time if (time := datetime.fromisoformat(text)).tzinfo else time.replace(tzinfo=UTC)
    return None
