"""A shard's parts of a job's sparse tables, and what a step does to them. It has no I/O."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import MessageError
from paceline.checkpoint.shard_file import Values
from paceline.tables.sparse import row_changes
from paceline.tables.sparse.gradients import RowGradients
from paceline.wire.array import Array
from paceline.wire.codec import MAX_MESSAGE_BYTES
from paceline.wire.messages.parameters import PullChanges, PulledChanges, PulledRows, PullRows, Push
from paceline.wire.messages.shards import Apply
from paceline_params.changed_keys import ChangedKeys

if TYPE_CHECKING:
    from paceline_params.sparse_part import SparsePart

_ROUNDS_KEPT = 4


class SparseTables:
    def __init__(self) -> None:
        self.by_name: dict[str, SparsePart] = {}

    @property
    def bytes(self) -> int:
        return sum(table.bytes for table in self.by_name.values())

    def state(self) -> Iterator[Values]:
        for table in self.by_name.values():
            yield from table.state()

    def delta(self, since: str, version: str) -> Iterator[Values]:
        for table in self.by_name.values():
            yield from row_changes.by_shard(table, version, since)

    def pull(self, pull: PullRows) -> PulledRows:
        table = self._table(pull.table)
        keys = table.check_owned(pull.keys.checked("uint64", -1))
        return PulledRows(values=Array.from_numpy(table.pull(keys, "initial" if pull.training else "zeros")))

    def pull_changes(self, pull: PullChanges) -> PulledChanges:
        table = self._table(pull.table)
        keys = table.changes.since(pull.since)
        if keys is None or len(keys) * (8 + 4 * table.config.dim) > MAX_MESSAGE_BYTES // 2:
            return PulledChanges()
        values = table.pull(keys, "initial")
        return PulledChanges(keys=Array.from_numpy(keys), values=Array.from_numpy(values))

    def gradients_in(self, push: Push, name: str) -> RowGradients:
        """Raises MessageError if they do not fit the table."""
        table, rows = self._table(name), push.rows[name]
        keys = table.check_owned(rows.keys.checked("uint64", -1))
        counts = (each.checked("float32", len(keys)) for each in (rows.shows, rows.clicks))
        return RowGradients(keys, rows.values.checked("float32", len(keys), table.config.dim), *counts)

    def _table(self, name: str) -> "SparsePart":
        if name not in self.by_name:
            raise MessageError(f"the job has no table {name!r}")
        return self.by_name[name]


class SparseStep:
    """The weighted mean of a step's batches, for each table. A key's gradients are added in batch order."""

    def __init__(self, tables: SparseTables, batches: list[Push]) -> None:
        self._tables = tables.by_name
        self._means: dict[str, RowGradients] = {}
        total = sum(push.weight for push in batches)
        for name in self._tables:
            from paceline.tables.sparse.merging import merge  # It needs numba, which most jobs never load.

            pushes = (push for push in batches if name in push.rows)
            if parts := [tables.gradients_in(push, name).times(push.weight / total) for push in pushes]:
                self._means[name] = merge(RowGradients.join(parts))

    def squares(self) -> Iterator[NDArray[np.float64]]:
        return (mean.squares() for mean in self._means.values())

    def apply(self, order: Apply, before: int, *, deltas: bool) -> None:
        """`before` is the step that the tables are at. `deltas` is for `geo` mode."""
        position = order.position
        for name, table in self._tables.items():
            evicted, shrunk = table.evicted, 0
            if deltas:
                table.changes.set_mark(before, _ROUNDS_KEPT)
            if mean := self._means.get(name):
                scaled = mean.times(-1.0 if deltas else order.clip_scale)
                table.push(scaled, order.lr_factor, draw=position.batches, deltas=deltas)
                table.changes.record(mean.keys)
            if (every := table.config.shrink_every) and position.step // every > before // every:
                shrunk = table.shrink()
            if shrunk or table.evicted > evicted:
                table.changes = ChangedKeys()  # Removed rows are not tracked, so trainers must forget all.
