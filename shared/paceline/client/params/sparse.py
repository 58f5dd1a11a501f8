"""Calls on a sparse table's rows. A push is checked and copied at once, and sent later, in order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import InputError
from paceline.client.params import arrays
from paceline.client.params.arrays import ArrayLike, KeysLike, OutputBuffer, bytes_of, check_shape, to_tensor
from paceline.client.params.repeated_keys import distinct_if_repeated
from paceline.client.params.session import Session
from paceline.client.params.shard_group import ShardCall, ShardGroup, check_size
from paceline.tables.sparse.gradients import RowGradients, check_finite, is_moderate, summed
from paceline.tables.sparse.keys import Floats, Indices, Keys, split
from paceline.transport.payloads import Allocator
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Outcome

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class RowPull:
    table: str
    shape: tuple[int, ...]
    """Of the caller's keys."""
    keys: Keys
    """Those to ask for, flat."""
    places: Indices | None
    """For each of the caller's keys its place among those, if the two differ."""
    training: bool
    out: OutputBuffer | None

    @classmethod
    def of(cls, table: str, keys: Keys, training: bool, out: OutputBuffer | None) -> Self:
        """It copies the keys."""
        asked, places = distinct_if_repeated(flat := keys.flatten()) or (flat, None)
        return cls(table, keys.shape, asked, places, training, out)


class ChangedRows(NamedTuple):
    keys: "torch.Tensor"
    values: "torch.Tensor"


async def pull_rows(session: Session, pulls: list[RowPull]) -> list[Any]:
    """Pulls of one table, as one. For each, its tensor or its own mistake."""
    dim = (await session.catalog.open(pulls[0].table)).sparse.dim
    results: dict[RowPull, Any] = {}
    targets: dict[RowPull, Floats] = {}
    for pull in pulls:
        shape = (*pull.shape, dim)
        try:
            check_size(4 * dim * pull.keys.size // session.shards.count)
            targets[pull] = pull.out.array if pull.out else np.empty(shape, np.float32)
            check_shape("out", targets[pull].shape, shape)
        except InputError as error:
            targets.pop(pull, None)
            results[pull] = error
    if targets:
        parts = [pull.keys for pull in targets]
        keys = parts[0] if len(parts) == 1 else np.concatenate(parts)
        repeating = {pull: pull.places for pull in targets if pull.places is not None}
        fetched = {pull: rows.reshape(-1, dim) for pull, rows in targets.items()}
        fetched |= {pull: np.empty((len(pull.keys), dim), np.float32) for pull in repeating}
        await _fetch(session, pulls[0], keys, list(fetched.values()))
        for pull, places in repeating.items():
            _gather(fetched[pull], places, targets[pull].reshape(-1, dim))
    results |= {pull: pull.out.finish() if pull.out else to_tensor(rows) for pull, rows in targets.items()}
    return [results[pull] for pull in pulls]


async def _fetch(session: Session, like: RowPull, keys: Keys, targets: list[Floats]) -> None:
    """One shard's rows go straight to the targets. Those of several must be put back in order."""

    def shard_call(own: Keys, into: list[Floats]) -> ShardCall:
        call = calls.PullSparse(table=like.table, count=len(own), training=like.training)
        return ShardCall(call, bytes_of(own), [bytes_of(rows) for rows in into])

    if session.shards.count == 1:
        await session.shards.send({0: shard_call(keys, targets)}, Outcome)
        return
    arrived, sources = np.empty((len(keys), targets[0].shape[1]), np.float32), np.empty(len(keys), np.int64)
    shard_calls, start = {}, 0
    for shard, places in enumerate(split(keys, session.shards.count)):
        if len(own := keys[places]):
            shard_calls[shard] = shard_call(own, [arrived[start : start + len(own)]])
            sources[places] = np.arange(start, start + len(own))
            start += len(own)
    await session.shards.send(shard_calls, Outcome)
    for rows in targets:
        _gather(arrived, sources[: len(rows)], rows)
        sources = sources[len(rows) :]


class RowPush:
    """Keys and their rows, copied into a payload for each shard that has any."""

    def __init__(self, table: str, keys: KeysLike, values: ArrayLike, what: str) -> None:
        self._table, self._what = str(table), what
        own_keys, floats = arrays.as_keys(keys), arrays.as_floats(values, what)
        self._keys_shape, self._shape = own_keys.shape, floats.shape
        if floats.ndim == 0 or floats.shape[:-1] != own_keys.shape:
            raise InputError(
                f"{what} should have the shape of the keys, {list(own_keys.shape)}, and then the "
                f"table's dim, not {list(floats.shape)}"
            )
        rows = floats.reshape(own_keys.size, floats.shape[-1])
        self._columns: list[NDArray[Any]] = [own_keys.reshape(-1), rows]
        self._shard_calls: dict[int, ShardCall] = {}

    @property
    def size(self) -> int:
        return sum(len(shard_call.payload) for shard_call in self._shard_calls.values())

    def as_weights(self, shards: ShardGroup) -> None:
        check_finite(self._columns[1], f"a value for table {self._table!r}")
        self._pack(shards, calls.PushSparseParam)

    def as_gradients(
        self, shards: ShardGroup, shows: "ArrayLike | None", clicks: "ArrayLike | None", lr_factor: float
    ) -> None:
        keys, values = self._columns
        given = {
            name: arrays.as_counts(each, name, self._keys_shape)
            for name, each in (("shows", shows), ("clicks", clicks))
            if each is not None
        }
        sent = values
        if distinct := distinct_if_repeated(keys):
            given = {"shows": np.ones(len(keys), np.float32)} | given
            given = {name: distinct.add_up(np.ascontiguousarray(each)) for name, each in given.items()}
            keys, sent = distinct.keys, distinct.add_up(np.ascontiguousarray(values))
        if not is_moderate(sent):
            check_finite(values, f"a gradient for table {self._table!r}")
            sums = summed(RowGradients.of(keys, sent)).values
            check_finite(sums, f"the sum of a key's gradients for table {self._table!r}")
        self._columns = [keys, sent, *given.values()]
        flags = {name: name in given for name in ("shows", "clicks")}
        self._pack(shards, calls.PushSparseGradient, lr_factor=lr_factor, **flags)

    def check_owner(self, shard: int, shards: int) -> None:
        if shard not in range(shards):
            raise InputError(f"there is no shard {shard!r} of {shards}")
        if others := self._shard_calls.keys() - {shard}:
            raise InputError(
                f"some keys belong to shard {min(others)} and not to {shard}; choose them with `shard_of`"
            )

    async def __call__(self, session: Session) -> None:
        dim = (await session.catalog.open(self._table)).sparse.dim
        check_shape(self._what, self._shape, (*self._keys_shape, dim))
        await session.shards.send(self._shard_calls, Outcome)

    def _pack(
        self, shards: ShardGroup, kind: type[calls.PushSparseParam | calls.PushSparseGradient], **fields: Any
    ) -> None:
        columns, self._columns = self._columns, []
        for shard, places in enumerate(split(columns[0], shards.count)):
            if count := len(columns[0]) if isinstance(places, slice) else len(places):
                payload = _payload(columns, places, count, shards.connections[shard].allocate)
                self._shard_calls[shard] = ShardCall(kind(table=self._table, count=count, **fields), payload)


async def pull_changes(session: Session, table: str) -> ChangedRows:
    """After a failure it asks for all rows, since a shard may have answered and forgotten its changes."""
    dim = (await session.catalog.open(table)).sparse.dim
    shard_call = ShardCall(calls.PullGeo(table=table, afresh=table not in session.followed))
    session.followed.discard(table)
    parts = await session.shards.send(dict.fromkeys(range(session.shards.count), shard_call), calls.Counted)
    session.followed.add(table)
    keys = np.concatenate([np.frombuffer(data[: 8 * each.count], np.int64) for each, data in parts])
    values = np.concatenate([np.frombuffer(data[8 * each.count :], np.float32) for each, data in parts])
    return ChangedRows(to_tensor(keys), to_tensor(values.reshape(-1, dim)))


def _payload(
    columns: list[NDArray[Any]], places: Indices | slice, count: int, allocate: Allocator
) -> memoryview:
    sizes = [count * column[:1].nbytes for column in columns]
    check_size(sum(sizes))
    payload, at = allocate(sum(sizes)), 0
    for column, size in zip(columns, sizes, strict=True):
        _gather(column, places, np.ndarray((count, *column.shape[1:]), column.dtype, payload, at))
        at += size
    return payload


def _gather(source: NDArray[Any], places: Indices | slice, out: NDArray[Any]) -> None:
    if isinstance(places, slice):
        out[:] = source[places]
    else:
        source.take(places, axis=0, out=out, mode="clip")  # Any other mode goes through a copy.
