"""A shard's part of a sparse table, in a job or standalone: the calls that it answers, and its saves.

Import it only when there is such a table, since numba takes a second to load.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import InputError, MessageError
from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.config.table import TableConfig
from paceline.tables.sparse import row_changes, saving
from paceline.tables.sparse.gradients import RowGradients, check_finite
from paceline.tables.sparse.keys import Floats, Keys, partitions_of
from paceline.tables.sparse.stored_format import as_served
from paceline.tables.sparse.table import SparseTable
from paceline.tables.sparse.update_rule import Rules
from paceline.transport.payloads import DONE, NO_PAYLOAD, Allocator, Reply
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import MAX_PAYLOAD_BYTES
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import ShardSlot
from paceline_params.changed_keys import ChangedKeys


class SparsePart(SparseTable):
    def __init__(self, name: str, config: TableConfig, slot: ShardSlot, rules: Rules) -> None:
        super().__init__(name, config, slot.index, slot.count, rules)
        self.changes = ChangedKeys()

    def serve(self, call: calls.TableCall, payload: memoryview, allocate: Allocator, factor: float) -> Reply:
        """`factor` is what the table's schedule multiplies the learning rate by."""
        dim = self.config.dim
        match call:
            case calls.PullSparse() if 4 * call.count * dim <= MAX_PAYLOAD_BYTES:
                (keys,), answer = self._unpack(payload, call.count), allocate(4 * call.count * dim)
                out: Floats = np.ndarray((call.count, dim), np.float32, answer)
                self.pull(keys, "create" if call.training else "zeros", out)
                return DONE[0], answer
            case calls.PushSparseGradient():
                shapes = [(dim,), *[()] * (call.shows + call.clicks)]
                keys, values, *counts = self._unpack(payload, call.count, *shapes)
                shows, clicks = (counts.pop(0) if given else None for given in (call.shows, call.clicks))
                self.push(RowGradients.of(keys, values, shows, clicks), call.lr_factor * factor)
                self.changes.record(keys, self.store.count)
            case calls.PushSparseParam():
                keys, values = self._unpack(payload, call.count, (dim,))
                check_finite(values, f"a value for table {self.name!r}")
                self.assign(keys, values)
                self.changes.record(keys, self.store.count)
            case calls.PullGeo():
                return self._changed_rows(call, allocate)
            case calls.ShrinkTable():
                return calls.Counted(count=self.shrink(call.threshold)), NO_PAYLOAD
            case calls.ReadPartition():
                rows = as_served(self.store.copy(self.store.numbers_in(call.partition)))
                return calls.Counted(count=len(rows)), rows[np.argsort(rows["key"])].view(np.uint8).data
            case calls.MeasureTable():
                count, waiting = self.store.count, self.candidates.count if self.candidates else 0
                size = calls.Measured(rows=count, memory=self.bytes, candidates=waiting, evicted=self.evicted)
                return size, NO_PAYLOAD
            case _:
                raise MessageError(f"the sparse table {self.name!r} cannot take it")
        return DONE

    def state(self, save: calls.WriteSave | None = None) -> Iterator[Values]:
        """What a save writes, or else a checkpoint. The table must not change until the last is taken."""
        if not save or save.mode == "checkpoint":
            return saving.checkpoint(self)
        return row_changes.by_partition(self, save.save, save.threshold, whole=save.mode == "base")

    def load(self, saves: list[Stored], base: str | None = None) -> None:
        """Fill an empty table from a checkpoint, or from a base and its deltas, whose last is `base`."""
        if not base:
            saving.restore(self, CheckpointReader(saves[0]), saves[0].accessors[self.name])
            return
        for stored in saves:
            saving.replay(self, CheckpointReader(stored))
        self.deltas.start_from(base, threshold=-math.inf)
        self.evict()

    def assign_own(self, keys: Keys, values: Floats) -> None:
        """Of a whole table's rows, those that belong to this shard."""
        if values.shape[1:] != (self.config.dim,):
            raise InputError(f"table {self.name!r} has dim {self.config.dim}, and its file {values.shape[1]}")
        check_finite(values, f"a value for table {self.name!r}")
        is_own = partitions_of(keys) % self.partitions.step == self.partitions.start
        self.assign(keys[is_own], values[is_own])

    def check_owned(self, keys: Keys) -> Keys:
        own = self.partitions
        if own.step > 1 and (np.flatnonzero(np.bincount(partitions_of(keys))) % own.step != own.start).any():
            raise MessageError(f"a key of table {self.name!r} belongs to another shard")
        return keys

    def _unpack(self, payload: memoryview, count: int, *shapes: tuple[int, ...]) -> list[NDArray[Any]]:
        """A copy of a payload's `count` keys, then views of its floats. `shapes` are those of one key's."""
        sizes = [4 * count * math.prod(shape) for shape in shapes]
        if (total := (at := 8 * count) + sum(sizes)) != len(payload):
            raise MessageError(f"{count:,} keys of {self.name!r} take {total:,} bytes, not {len(payload):,}")
        arrays: list[NDArray[Any]] = [self.check_owned(np.frombuffer(payload[:at], np.uint64).copy())]
        for size, shape in zip(sizes, shapes, strict=True):
            arrays.append(np.frombuffer(payload[at : at + size], np.float32).reshape(count, *shape))
            at += size
        return arrays

    def _changed_rows(self, call: calls.PullGeo, allocate: Allocator) -> Reply:
        changed = None if call.afresh else self.changes.since(call.line)
        self.changes.set_mark(call.line)
        keys = self.store.rows["key"] if changed is None else changed[self.store.find(changed) >= 0]
        payload = allocate(len(keys) * (8 + 4 * self.config.dim))
        sent_keys = np.frombuffer(payload[: keys.nbytes], np.uint64)
        values = np.frombuffer(payload[keys.nbytes :], np.float32)
        sent_keys[:] = keys
        self.pull(sent_keys, "zeros", values.reshape(-1, self.config.dim))
        return calls.Counted(count=len(keys)), payload


@cache
def compile_kernels() -> None:
    """Call it off the event loop, since quick calls will later run the kernels on the loop."""
    table = SparseTable("scratch", TableConfig(dim=2, admission=2))
    keys = np.arange(4096, dtype=np.uint64).repeat(2)
    table.push(RowGradients.of(keys, table.pull(keys, "create")))
    table.remove(keys[::2].copy())
