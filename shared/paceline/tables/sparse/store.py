"""Rows by key: a flat array with no gaps, and an index for each partition.

Rows never move as the array grows. Each index doubles by itself, and at a load of its own, so that no call
rehashes more than a small part of the table. A removal changes the numbers of other rows.

Under a memory budget the end of the array lies in a file, and rows that are shown often move to its start.
"""

import numpy as np

from paceline.base.errors import JobError
from paceline.config.table import PARTITIONS
from paceline.tables.sparse import kernels
from paceline.tables.sparse.arena import Arena, SpillingArena
from paceline.tables.sparse.keys import Floats, Indices, Keys, partitions_of
from paceline.tables.sparse.thread_pool import parallel_for
from paceline.wire.row_layout import Accessor, TableRows, scores

_FIRST_SLOTS = 16
_MOST_LOAD = np.linspace(0.5, 0.75, PARTITIONS)
_MOST_REMEMBERED = 1 << 18
_MOST_ROWS = 2**32 - 2
INDEX_BYTES = 20
"""What a row costs in the indexes, on average."""


class TableFull(JobError):
    pass


class RowStore:
    def __init__(self, accessor: Accessor, memory_bytes: int | None = None) -> None:
        self._is_half, self._memory_bytes, self._clock = accessor.is_half, memory_bytes, 0
        self.count = 0
        self.counts = np.zeros(PARTITIONS, np.int64)
        """The rows in each partition."""
        self.row_bytes = size = accessor.dtype.itemsize
        self._row_arena, self._slot_arena = SpillingArena() if memory_bytes else Arena(), Arena()
        memory = self._row_arena.bytes[: min(len(self._row_arena.bytes) // size, _MOST_ROWS) * size]
        self._rows = memory.view(accessor.dtype)
        self._words = memory.view(np.uint64).reshape(len(self._rows), -1)
        self.floats = self._words.view(np.float32)
        self._slots = self._slot_arena.bytes.view(np.int64)
        self._regions = np.array([(_FIRST_SLOTS * each, _FIRST_SLOTS - 1) for each in range(PARTITIONS)])
        self._slots_end = _FIRST_SLOTS * PARTITIONS
        self._last_find: tuple[Keys, Indices] | None = None

    @property
    def rows(self) -> TableRows:
        """A view of all rows."""
        return self._rows[: self.count]

    @property
    def bytes(self) -> int:
        return self.count * self.row_bytes + 8 * int((self._regions[:, 1] + 1).sum())

    def find(self, keys: Keys) -> Indices:
        """Each key's row number, or -1. A push tends to name the keys of the pull before it."""
        if self._last_find and np.array_equal(self._last_find[0], keys):
            return self._last_find[1].copy()
        return self.read(keys, np.empty((len(keys), 0), np.float32)).copy()

    def read(self, keys: Keys, weights: Floats) -> Indices:
        """As `find`, and fills in the keys' weights, or zeros. The result must not be changed."""
        found, index = np.empty(len(keys), np.int64), (self._slots, self._regions, self._words)
        direct = np.empty((len(keys), 0), np.float32) if self._is_half else weights
        parallel_for(lambda part: kernels.find(*index, keys[part], found[part], direct[part]), len(keys))
        if direct.shape != weights.shape:
            weights[:] = self.copy(found)["weights"]
        self._last_find = (keys.copy(), found) if len(keys) <= _MOST_REMEMBERED else None
        return found

    def copy(self, numbers: Indices) -> TableRows:
        """Whole rows. Row -1 is zeros."""
        out = np.empty((len(numbers), self.floats.shape[1]), np.float32)
        kernels.gather(self.floats, numbers, out)
        return out.reshape(-1).view(self._rows.dtype)

    def write(self, numbers: Indices, rows: TableRows) -> None:
        self._words[numbers] = rows.view(np.uint64).reshape(len(rows), self._words.shape[1])

    def add(self, keys: Keys, rows: TableRows | None = None) -> Indices:
        """Add keys that are distinct and absent, with these rows or with zeros. Returns their numbers."""
        start, stop = self.count, self.count + len(keys)
        if stop > len(self._rows):
            raise TableFull(f"{stop:,} rows are more than this server's memory holds; add shards")
        counts = self.counts + np.bincount(partitions_of(keys), minlength=PARTITIONS)
        for partition in np.flatnonzero(counts > _MOST_LOAD * (self._regions[:, 1] + 1)):
            self._grow(partition, counts[partition] / _MOST_LOAD[partition])
        if self._memory_bytes and isinstance(self._row_arena, SpillingArena):
            in_memory = max(
                self._memory_bytes - self.bytes + self.count * self.row_bytes, self._memory_bytes // 8
            )
            try:
                self._row_arena.reserve(stop * self.row_bytes, in_memory)
            except OSError as error:
                raise TableFull(f"a table's rows beyond memory_bytes do not fit in TMPDIR: {error}") from None
        self._words[start:stop].reshape(-1)[:] = 0 if rows is None else rows.view(np.uint64)
        self._words[start:stop, 0] = keys
        kernels.link(self._slots, self._regions, keys, start)
        self.count, self.counts, self._last_find = stop, counts, None
        return np.arange(start, stop)

    def remove(self, keys: Keys) -> None:
        """Remove keys that are distinct and present."""
        kernels.remove(self._slots, self._regions, self._words, self.count, keys)
        self.count, self._last_find = self.count - len(keys), None
        self.counts -= np.bincount(partitions_of(keys), minlength=PARTITIONS)
        if len(keys) > self.count // 8:  # A few would be back too soon to be worth it.
            self._row_arena.release(self.count * self.row_bytes, len(self._row_arena.bytes))

    def promote(self, numbers: Indices) -> None:
        """Each of these distinct rows that is on disk replaces the next in memory, if that is colder."""
        held = min(self._row_arena.in_memory // self.row_bytes, self.count)
        if not (held < self.count and len(cold := numbers[numbers >= held][:held])):
            return
        places, shows = (self._clock + np.arange(len(cold))) % held, self.rows["shows"]
        self._clock, is_better = self._clock + len(cold), shows[cold] > 2 * shows[places]
        kernels.swap(self._slots, self._regions, self._words, cold[is_better], places[is_better])
        self._last_find = None

    def numbers_in(self, partition: int) -> Indices:
        start, mask = self._regions[partition]
        slots = self._slots[start : start + mask + 1]
        numbers: Indices = (slots[slots != 0] & 0xFFFFFFFF) - 1
        return numbers

    def coldest(self, partition: int, keep: int) -> Keys:
        """All of a partition's keys but the best `keep`, by score and then by key."""
        rows = self.copy(self.numbers_in(partition))
        keys: Keys = rows["key"][np.lexsort((rows["key"], scores(rows)))[: len(rows) - keep]]
        return keys

    def _grow(self, partition: np.intp, wanted: float) -> None:
        start, mask = map(int, self._regions[partition])
        size = 1 << int(wanted).bit_length()
        if self._slots_end + size > len(self._slots):
            raise TableFull("a table's index is more than this server's memory holds; add shards")
        kernels.relink(self._slots, self._slots[start : start + mask + 1], self._slots_end, size - 1)
        self._regions[partition] = self._slots_end, size - 1
        self._slots_end += size
        self._slot_arena.release(8 * start, 8 * (start + mask + 1))
