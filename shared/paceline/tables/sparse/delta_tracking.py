"""Tracks what a serving copy of a table lacks, in a job or standalone. No I/O.

Its rules:
- A base and its deltas always equal a new base. A reader applies a delta's deletions before its rows.
- A version is staged, written, and only then confirmed. What was never confirmed is in the next delta again.
- With a threshold, the copy has the rows that score at least that. With none it has all, and may also stand
  at any state since the base, as a job's server does that has loaded a checkpoint.

The rows' marks say what has changed. While few have, their keys are kept too, which spares reading all marks.
"""

from typing import NamedTuple

import numpy as np

from paceline.tables.sparse.kernels import CHANGED
from paceline.tables.sparse.keys import Indices, Keys
from paceline.tables.sparse.store import RowStore
from paceline.wire.row_layout import scores

_SERVED = 2
"""The serving copy may have the row."""
_NO_KEYS = np.empty(0, np.uint64)


class StagedDelta(NamedTuple):
    deleted: Keys
    rows: Indices


class DeltaTracker:
    def __init__(self, store: RowStore) -> None:
        self._store = store
        self._forget()

    def _forget(self) -> None:
        self.base: str | None = None
        """The version that the next delta counts from."""
        self._staged: str | None = None
        self._threshold: float | None = None
        self._unconfirmed = _NO_KEYS
        self._changed: list[Keys] | None = None
        self._removed: list[Keys] = []
        self._changed_count = self._removed_count = 0

    def start_from(self, version: str, threshold: float | None) -> None:
        """The table has just been loaded from this version."""
        self._forget()
        self.base = self._staged = version
        self._store.rows["marks"], self._threshold = _SERVED, threshold
        self._changed = []

    def note_change(self, keys: Keys) -> None:
        if self._changed is None:
            return
        self._changed_count += len(keys)
        if self._changed_count > self._store.count // 4:  # Reading all marks costs what these changes did.
            self._changed = None
        else:
            self._changed.append(keys.copy())

    def note_decay(self) -> None:
        """Any row's score may have fallen below the threshold."""
        if self._threshold is not None:
            self._changed = None

    def note_removal(self, numbers: Indices) -> None:
        """Call it while the rows are still there."""
        if self._staged is None:
            return
        rows = self._store.rows
        if self._threshold is not None:
            numbers = numbers[rows["marks"][numbers] & _SERVED != 0]
        if len(numbers):
            self._removed.append(rows["key"][numbers])
            self._removed_count += len(numbers)
        if self._threshold is None and self._removed_count > len(rows):
            self._forget()  # All rows are the lesser load, and a shard that is never asked keeps no more.

    def stage(self, version: str, threshold: float | None, *, whole: bool) -> StagedDelta:
        """Choose the rows to serve: all of them, or what has changed since `base`."""
        rows, owed = self._store.rows, np.unique(np.concatenate([self._unconfirmed, *self._removed]))
        found = self._store.find(owed)
        rows["marks"][found[found >= 0]] = CHANGED | _SERVED
        if whole or self._changed is None or threshold != self._threshold:
            numbers, considered = np.arange(len(rows)), rows
        else:
            numbers = np.unique(self._store.find(np.concatenate([owed, *self._changed])))
            considered = self._store.copy(numbers := numbers[numbers >= 0])
        keys, marks = considered["key"], considered["marks"]
        is_kept = np.ones(len(keys), bool) if threshold is None else scores(considered) >= threshold
        is_written = is_kept & (whole | (marks != _SERVED))
        deleted = np.concatenate([owed[found < 0], keys[~is_kept & (marks & _SERVED != 0)]])
        differs = marks != (new_marks := is_kept * np.uint16(_SERVED))  # Other rows may stay on disk.
        rows["marks"][numbers[differs]] = new_marks[differs]

        self._staged, self._threshold = version, threshold
        self._unconfirmed = np.concatenate([deleted, keys[is_written]]) if self.base else _NO_KEYS
        self._changed, self._removed, self._changed_count, self._removed_count = [], [], 0, 0
        return StagedDelta(_NO_KEYS if whole else deleted, numbers[is_written])

    def confirm(self, version: str) -> None:
        """The copy has this version. If that is not the base or the last staged, no delta can follow it."""
        if version == self._staged:
            self.base, self._unconfirmed = version, _NO_KEYS
        elif version != self.base:
            self.base = None
