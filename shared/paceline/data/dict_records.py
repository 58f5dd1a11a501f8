"""Records that come as dicts by column, from a stream or in a request, and not from a file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.data.base_kind import Kind
from paceline.data.formats.base import RULES, File, Query
from paceline.data.records import Bad, Block, Cells


def stand_in_file(name: str, query: Query) -> File:
    layout = {"split": "test", "classes": query.config.classes or []}
    return File(name, None, "own", counts="item", layout=layout, rules=RULES)


def block_of(kind: Kind, query: Query, file: File, records: Sequence[Any], first: int = 1) -> Block:
    """Their places count from `first`. One that lacks a column is bad, so that no slip passes for a null."""
    names = [str(column) for column in query.columns]
    checked = [_checked(record, names) for record in records]
    columns = [
        [record if type(record) is Bad else record.get(name) for record in checked]
        for name in (*names, *query.optional)
    ]
    return kind.records(Cells(first + np.arange(len(records)), columns), query, file)


def _checked(record: Any, names: list[str]) -> Any:
    if isinstance(record, str) and len(names) == 1:
        return {names[0]: record}
    if not isinstance(record, Mapping):
        return (
            record
            if type(record) is Bad
            else Bad(f"the record is {type(record).__name__}, not a dict by column")
        )
    absent = next((name for name in names if name not in record), None)
    return (
        record
        if absent is None
        else Bad(f"it has no column {absent!r}; for a missing value, give an empty one")
    )
