"""A shard's part of a job's sparse tables, and their share in a step. No I/O but for loading.

The tables' code is imported on first use, since numba takes a second that most jobs can save.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import MessageError
from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.keys import Keys, partitions_of
from paceline.tables.sparse.rule import Rules
from paceline.wire.array import Array
from paceline.wire.codec import MAX_MESSAGE_BYTES
from paceline.wire.messages.parameters import (
    PullChanges,
    PulledChanges,
    PulledRows,
    PullRows,
    Push,
    PushedRows,
)
from paceline.wire.messages.shards import Apply, Load

if TYPE_CHECKING:
    from paceline.tables.sparse.table import SparseTable

_ROUNDS_KEPT = 4


class SparseTables:
    def __init__(self) -> None:
        self.by_name: dict[str, SparseTable] = {}
        self.changes: dict[str, dict[int, Keys]] = defaultdict(dict)
        """In `geo` mode, the keys that each of the last rounds has changed, by its first step."""

    @classmethod
    def load(cls, order: Load, rules: Rules) -> Self:
        tables = cls()
        for spec in order.tables:
            from paceline.tables.sparse import saving
            from paceline.tables.sparse.table import SparseTable

            table = SparseTable(spec.name, spec.config, order.seat.index, order.seat.count, rules)
            if order.stored:
                saving.restore(table, CheckpointReader(order.stored), order.stored.accessors[spec.name])
            tables.by_name[spec.name] = table
        return tables

    @property
    def bytes(self) -> int:
        return sum(table.bytes for table in self.by_name.values())

    def state(self) -> Iterator[Values]:
        for table in self.by_name.values():
            from paceline.tables.sparse import saving

            yield from saving.checkpoint(table)

    def pull(self, pull: PullRows) -> PulledRows:
        keys = self._own_keys(pull.table, pull.keys)
        values = self.by_name[pull.table].pull(keys, "imagine" if pull.training else "zeros")
        return PulledRows(values=Array.from_numpy(values))

    def pull_changes(self, pull: PullChanges) -> PulledChanges:
        table, rounds = self._table(pull.table), self.changes[pull.table]
        if pull.since not in rounds:
            return PulledChanges()
        keys = np.unique(np.concatenate([keys for step, keys in rounds.items() if step >= pull.since]))
        if len(keys) * (8 + 4 * table.config.dim) > MAX_MESSAGE_BYTES // 2:
            return PulledChanges()
        return PulledChanges(
            keys=Array.from_numpy(keys), values=Array.from_numpy(table.pull(keys, "imagine"))
        )

    def check(self, push: Push) -> None:
        for name, rows in push.rows.items():
            self.unpack(name, rows)

    def unpack(self, name: str, rows: PushedRows) -> RowGradients:
        keys = self._own_keys(name, rows.keys)
        values = rows.values.checked("float32", len(keys), self.by_name[name].config.dim)
        return RowGradients(
            keys, values, *(each.checked("float32", len(keys)) for each in (rows.shows, rows.clicks))
        )

    def _table(self, name: str) -> "SparseTable":
        if name not in self.by_name:
            raise MessageError(f"the job has no table {name!r}")
        return self.by_name[name]

    def _own_keys(self, name: str, array: Array) -> Keys:
        keys, held = array.checked("uint64", -1), self._table(name).partitions
        if held.step > 1 and (partitions_of(keys) % held.step != held.start).any():
            raise MessageError(f"a key of table {name!r} belongs to another shard")
        return keys


class SparseStep:
    """The weighted mean of a step's batches, for each table. A key's gradients are added in batch order."""

    def __init__(self, tables: SparseTables, batches: list[Push]) -> None:
        self._tables, self._changes = tables.by_name, tables.changes
        self._means: dict[str, RowGradients] = {}
        total = sum(push.weight for push in batches)
        for name in self._tables:
            from paceline.tables.sparse.merging import merge

            having = (push for push in batches if name in push.rows)
            if parts := [tables.unpack(name, push.rows[name]).times(push.weight / total) for push in having]:
                self._means[name] = merge(RowGradients.join(parts))

    def squares(self) -> Iterator[NDArray[np.float64]]:
        return (mean.squares() for mean in self._means.values())

    def apply(self, order: Apply, before: int, *, deltas: bool) -> None:
        """`before` is the step that the tables stand at."""
        position = order.position
        for name, table in self._tables.items():
            mean, evicted, shrunk = self._means.get(name), table.evicted, 0
            if mean:
                scaled = mean.times(-1.0 if deltas else order.clip_scale)
                table.push(scaled, order.lr_factor, draw=position.batches, deltas=deltas)
            if (every := table.config.shrink_every) and position.step // every > before // every:
                shrunk = table.shrink()
            if deltas:
                rounds = self._changes[name]
                rounds[before] = mean.keys if mean else np.empty(0, np.uint64)
                if shrunk or table.evicted > evicted:
                    rounds.clear()  # Trainers then forget all that they know.
                elif len(rounds) > _ROUNDS_KEPT:
                    del rounds[min(rounds)]
