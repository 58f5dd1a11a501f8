"""What readers hand on: cells from a format, then records from a kind.

Every record has a *place* in its file: a byte offset, or the number of its line, row or item. Places
rise strictly within a file, so one place is all that is needed to resume a unit.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int64]

_SURROGATE = re.compile("[\ud800-\udfff]")


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which no encoding can carry."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


@dataclass(frozen=True, slots=True)
class Bad:
    """Stands where a record, or a cell, could not be read."""

    reason: str


NOT_UTF8 = Bad('the record is not UTF-8; if the file is in another encoding, set it (encoding = "cp1252")')
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none", r"\n", "?")
"""How tables spell a missing value, in lower case."""


def is_missing_label(text: str) -> bool:
    """A class is often called "none", but "None" is Python's word for no value."""
    return text == "None" or (text.lower() in (*MISSING_WORDS, "<na>") and text.lower() != "none")


def is_null(cell: Any) -> bool:
    """NaN is how pandas spells null."""
    return cell is None or (isinstance(cell, float) and not math.isfinite(cell))


@dataclass(frozen=True, slots=True)
class Cells:
    """The wanted columns of some consecutive rows. A row that is unreadable has a Bad in every column."""

    places: Places
    columns: list[list[Any]]
    splits: list[Any] | None = None
    """The file's split column, if it has one."""


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive records of one file. Each is a Bad, or any value that msgpack carries unchanged."""

    places: Places
    records: list[Any]
    sizes: NDArray[np.int64]
    """About how many bytes each record holds. These decide where chunks end."""

    def __len__(self) -> int:
        return len(self.records)

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Self:
        places, sizes = (
            np.concatenate([each.places for each in blocks]),
            np.concatenate([each.sizes for each in blocks]),
        )
        return cls(places, [record for each in blocks for record in each.records], sizes)

    def between(self, start: int, stop: int) -> Self:
        return type(self)(self.places[start:stop], self.records[start:stop], self.sizes[start:stop])

    def where(self, keep: NDArray[np.bool_]) -> Self:
        if keep.all():
            return self
        records = [self.records[index] for index in np.flatnonzero(keep).tolist()]
        return type(self)(self.places[keep], records, self.sizes[keep])
