"""`data.split_column`: which split a record belongs to, by a number or a time of its own."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from paceline.base.errors import InputError
from paceline.config.data_source import HELD_OUT, SourceConfig, Split
from paceline.data.records import Bad

_Value = Decimal | datetime


def splits_of(cells: list[Any], source: SourceConfig, decimal: str) -> list[Split | Bad]:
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
