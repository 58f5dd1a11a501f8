"""Tracks what a serving copy of a table lacks, so that a base and its deltas always equal a new base.

A base or a delta is staged, written, and only then confirmed. Whatever was staged and never confirmed is in
the next delta again. A reader applies a delta's deletions before its rows.
"""

import numpy as np

from paceline.tables.sparse.kernels import CHANGED
from paceline.tables.sparse.keys import Indices, Keys
from paceline.tables.sparse.store import RowStore
from paceline.wire.row_layout import scores

_STAGED = 2
_SERVED = 4
"""The serving copy may have the row."""


class DeltaTracker:
    def __init__(self, store: RowStore) -> None:
        self._store = store
        self._deleted: list[Keys] = []
        self._deleted_staged = 0

    def note_removal(self, numbers: Indices) -> None:
        rows = self._store.rows
        if len(served := numbers[rows["marks"][numbers] & _SERVED != 0]):
            self._deleted.append(rows["key"][served])

    def stage(self, threshold: float, *, whole: bool) -> Keys:
        """Choose all rows that score at least `threshold`, or the changed ones. Returns the deletions."""
        rows = self._store.rows
        marks, is_kept = rows["marks"], scores(rows) >= threshold
        self.note_removal(np.flatnonzero(~is_kept))
        is_new = whole | (marks != _SERVED)
        marks[:] = np.where(is_kept, np.where(is_new, _SERVED | _STAGED, _SERVED), 0)
        self._deleted_staged = len(self._deleted)
        return np.unique(np.concatenate([np.empty(0, np.uint64), *([] if whole else self._deleted)]))

    def staged_in(self, partition: int) -> Indices:
        numbers = self._store.numbers_in(partition)
        staged: Indices = numbers[self._store.rows["marks"][numbers] & _STAGED != 0]
        return staged

    def confirm(self) -> None:
        self._store.rows["marks"] &= CHANGED | _SERVED
        del self._deleted[: self._deleted_staged]
        self._deleted_staged = 0

    def mark_all_served(self) -> None:
        """The table has just been loaded from the serving copy."""
        self._store.rows["marks"] = _SERVED
        self._deleted, self._deleted_staged = [], 0
