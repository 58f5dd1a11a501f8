"""Calls on a dense table: one flat vector of float32, of which each shard holds a range."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from paceline.base.errors import InputError
from paceline.client.params.arrays import Arrays, OutputBuffer, as_floats, as_list, bytes_of, to_tensor
from paceline.client.params.session import Session
from paceline.client.params.shard_group import ShardCall
from paceline.config.standalone import DenseConfig
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.sparse.gradients import check_finite
from paceline.tables.sparse.keys import Floats
from paceline.wire.messages.calls import Call, Outcome
from paceline.wire.messages.table_calls import PullDense, PushDenseGradient, PushDenseParam

if TYPE_CHECKING:
    import torch


def flatten(arrays: Arrays, what: str) -> Floats:
    """A checked copy of the tensors, one after the other."""
    parts = (as_floats(each, what).reshape(-1) for each in as_list(arrays))
    flat = np.concatenate([np.empty(0, np.float32), *parts])
    check_finite(flat, what)
    return flat


async def pull(
    session: Session, table: str, out: list[OutputBuffer] | None, start: int, stop: int | None
) -> "list[torch.Tensor]":
    size = (await session.catalog.open(table)).dense.size
    stop = size if stop is None else stop
    _check_range(table, size, start, stop)
    targets = [np.empty(stop - start, np.float32)] if out is None else [each.array for each in out]
    if (given := sum(each.size for each in targets)) != stop - start:
        raise InputError(f"out has {given:,} elements, for {stop - start:,} of table {table!r}")
    await read(session, table, size, start, targets)
    return [to_tensor(targets[0])] if out is None else [each.finish() for each in out]


async def read(session: Session, table: str, size: int, start: int, targets: list[Floats]) -> None:
    """Fill contiguous arrays, one after the other, from element `start` on."""
    shard_calls = {}
    for shard, own in _shares(session, size, start, start + sum(each.size for each in targets)).items():
        into, at = [], start
        for target in targets:
            into.append(bytes_of(target.reshape(-1)[max(own.start - at, 0) : max(own.stop - at, 0)]))
            at += target.size
        shard_calls[shard] = ShardCall(PullDense(table=table, start=own.start, stop=own.stop), into=into)
    await session.shards.send(shard_calls, Outcome)


async def push_weights(session: Session, table: str, values: Floats, start: int | None) -> None:
    await _push(session, table, values, start, lambda own: PushDenseParam(table=table, start=own.start))


async def push_gradient(session: Session, table: str, values: Floats, lr_factor: float) -> None:
    await _push(session, table, values, None, lambda _: PushDenseGradient(table=table, lr_factor=lr_factor))


async def _push(
    session: Session, table: str, values: Floats, start: int | None, call: Callable[[range], Call]
) -> None:
    """With no `start`, the values are for the whole table."""
    size, first = (await session.catalog.open(table)).dense.size, start or 0
    if start is None and len(values) != size:
        raise InputError(f"table {table!r} has {size:,} elements, not {len(values):,}")
    _check_range(table, size, first, first + len(values))
    shard_calls = {
        shard: ShardCall(call(own), bytes_of(values[own.start - first : own.stop - first]))
        for shard, own in _shares(session, size, first, first + len(values)).items()
    }
    await session.shards.send(shard_calls, Outcome)


def _shares(session: Session, size: int, start: int, stop: int) -> dict[int, range]:
    ranges = _ranges(size, session.shards.count)
    shares = (range(max(start, own.start), min(stop, own.stop)) for own in ranges)
    return {shard: share for shard, share in enumerate(shares) if share}


@lru_cache
def _ranges(size: int, shards: int) -> list[range]:
    parts = cut(lay_out((DenseConfig(size=size).tensor(""),)), shards)
    return [range(part.pieces[0].start, part.pieces[0].stop) if part.pieces else range(0) for part in parts]


def _check_range(table: str, size: int, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= size:
        raise InputError(f"elements {start:,} to {stop:,} are not within the {size:,} of table {table!r}")
