"""The calls that read a sparse table, which a job's shard answers as a standalone one does."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import MessageError
from paceline.client.params.arrays import bytes_of
from paceline.tables.sparse.keys import Floats, partitions_of
from paceline.tables.sparse.stored_format import as_served
from paceline.transport.direct_connection import NOTHING
from paceline.transport.rpc_server import Reply
from paceline.transport.shared_window import Room
from paceline.wire.messages.calls import MAX_PAYLOAD_BYTES, Outcome
from paceline.wire.messages.table_calls import (
    Counted,
    Measured,
    MeasureTable,
    PullSparse,
    ReadPartition,
    TableCall,
)

if TYPE_CHECKING:
    from paceline.tables.sparse.table import SparseTable

DONE: Reply = (Outcome(), NOTHING)


def read(table: "SparseTable", call: TableCall, payload: memoryview, room: Room) -> Reply:
    match call:
        case PullSparse() if 4 * call.count * table.config.dim <= MAX_PAYLOAD_BYTES:
            (keys,) = unpack(table, payload, call.count)
            answer = room(4 * call.count * table.config.dim)
            out: Floats = np.ndarray((call.count, table.config.dim), np.float32, answer)
            table.pull(keys, "create" if call.training else "zeros", out)
            return DONE[0], answer
        case ReadPartition():
            rows = as_served(table.store.copy(table.store.numbers_in(call.partition)))
            return Counted(count=len(rows)), bytes_of(rows[np.argsort(rows["key"])])
        case MeasureTable():
            candidates = table.candidates.count if table.candidates else 0
            sizes = Measured(
                rows=table.store.count, memory=table.bytes, candidates=candidates, evicted=table.evicted
            )
            return sizes, NOTHING
    raise MessageError(f"the sparse table {table.name!r} cannot take it")


def unpack(
    table: "SparseTable", payload: memoryview, count: int, *shapes: tuple[int, ...]
) -> list[NDArray[Any]]:
    """A copy of a payload's `count` keys, then views of its floats in each of the shapes that a key has."""
    sizes = [8 * count, *(4 * count * math.prod(shape) for shape in shapes)]
    if sum(sizes) != len(payload):
        raise MessageError(
            f"{count:,} keys of {table.name!r} take {sum(sizes):,} bytes, not {len(payload):,}"
        )
    arrays: list[NDArray[Any]] = [np.frombuffer(payload[: sizes[0]], np.uint64).copy()]
    at, held = sizes[0], table.partitions
    if (
        held.step > 1
        and (np.flatnonzero(np.bincount(partitions_of(arrays[0]))) % held.step != held.start).any()
    ):
        raise MessageError(f"a key of table {table.name!r} belongs to another shard")
    for size, shape in zip(sizes[1:], shapes, strict=True):
        arrays.append(np.frombuffer(payload[at : at + size], np.float32).reshape(count, *shape))
        at += size
    return arrays
