"""A standalone shard's part of a sparse table. `Contents` describes the methods."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.client.params.arrays import check_finite
from paceline.config.table import TableConfig
from paceline.tables.sparse import saving
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.rule import Rules
from paceline.tables.sparse.table import SparseTable
from paceline.transport.direct_connection import NOTHING
from paceline.transport.rpc_server import Reply
from paceline.transport.shared_window import Room
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import ShardSlot
from paceline.wire.messages.table_calls import (
    Counted,
    PullGeo,
    PushSparseGradient,
    PushSparseParam,
    SaveMode,
    ShrinkTable,
    TableCall,
)
from paceline.wire.row_layout import Accessor
from paceline_params.sparse_reads import DONE, read, unpack
from paceline_params.standalone.changed_keys import Followers


class SparseContents:
    def __init__(self, name: str, config: TableConfig, seat: ShardSlot, rules: Rules) -> None:
        self._table = SparseTable(name, config, seat.index, seat.count, rules)
        self.accessor: Accessor | None = self._table.accessor
        self._followers = Followers()
        _warm_up()

    def serve(self, call: TableCall, payload: memoryview, room: Room, lr_factor: float) -> Reply:
        table, row = self._table, (self._table.config.dim,)
        match call:
            case PushSparseGradient():
                keys, values, *counts = unpack(
                    table, payload, call.count, row, *[()] * (call.shows + call.clicks)
                )
                shows, clicks = (
                    counts.pop(0) if is_given else None for is_given in (call.shows, call.clicks)
                )
                gradients = RowGradients.of(keys, values, shows, clicks)
                table.push(gradients, call.lr_factor * lr_factor)
                self._followers.note(gradients.keys, table.store.count)
            case PushSparseParam():
                keys, values = unpack(table, payload, call.count, row)
                check_finite(values, f"a value for table {table.name!r}")
                table.assign(keys, values)
                self._followers.note(keys, table.store.count)
            case PullGeo():
                if call.afresh:
                    self.forget(call.line)
                return self._changes(call.line, room)
            case ShrinkTable():
                return Counted(count=table.shrink(call.threshold)), NOTHING
            case _:
                return read(table, call, payload, room)
        return DONE

    def state(self, mode: SaveMode, threshold: float) -> Iterator[Values]:
        if mode == "checkpoint":
            return saving.checkpoint(self._table)
        return saving.publication(self._table, threshold, whole=mode == "base")

    def confirm(self) -> None:
        self._table.publisher.confirm()

    def fill(self, mode: SaveMode, saves: list[Stored]) -> None:
        if mode == "checkpoint":
            saving.restore(self._table, CheckpointReader(saves[0]), saves[0].accessors[self._table.name])
            return
        for stored in saves:
            saving.replay(self._table, CheckpointReader(stored))
        self._table.publisher.adopt()
        self._table.evict()

    def forget(self, line: str) -> None:
        self._followers.forget(line)

    def _changes(self, line: str, room: Room) -> Reply:
        store, changed = self._table.store, self._followers.take(line)
        keys = store.rows["key"] if changed is None else changed[store.find(changed) >= 0]
        payload = room(len(keys) * (8 + 4 * self._table.config.dim))
        own = np.frombuffer(payload[: keys.nbytes], np.uint64)
        values = np.frombuffer(payload[keys.nbytes :], np.float32)
        own[:] = keys
        self._table.pull(own, "zeros", values.reshape(-1, self._table.config.dim))
        return Counted(count=len(keys)), payload


@cache
def _warm_up() -> None:
    """Compile the kernels now, off the event loop, where later calls will run them."""
    table = SparseTable("scratch", TableConfig(dim=2, admission=2))
    keys = np.arange(4096, dtype=np.uint64).repeat(2)
    table.push(RowGradients.of(keys, table.pull(keys, "create")))
    table.remove(keys[::2].copy())
