"""`ParamClient`: tables on parameter servers, for a user's own loop."""

import atexit
import functools
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, get_args, overload

from paceline.base.errors import InputError
from paceline.client.params import argument_checks as checks
from paceline.client.params import arrays, dense, export, maintenance, saves, sparse
from paceline.client.params.arrays import ArrayLike, Arrays, KeysLike, OutputBuffer
from paceline.client.params.catalog import Table
from paceline.client.params.client_messages import DEPTH, Handler, pack
from paceline.client.params.dispatcher import Dispatcher
from paceline.client.params.future import Future
from paceline.client.params.maintenance import Stat
from paceline.client.params.session import Session, open_session
from paceline.client.params.shard_connection import ClientSettings
from paceline.client.params.url import access_at, access_of_job, url_of
from paceline.tables.sparse.keys import Indices, partitions_of
from paceline.transport.links import Transport
from paceline.wire.messages.table_calls import Arrive, BarrierKind, SaveMode, Timing

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
T = TypeVar("T")
Location = str | os.PathLike[str]


def _call(
    method: "Callable[Concatenate[ParamClient, P], Future[T]]",
) -> "Callable[Concatenate[ParamClient, P], Future[T]]":
    """A mistake in the arguments fails the call's future, like one that takes the servers to find."""

    @functools.wraps(method)
    def call(self: "ParamClient", /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            return method(self, *args, **kwargs)
        except InputError as error:
            return self._dispatcher.refuse(error)

    return call


class ParamClient:
    """A connection to every shard, safe from any number of threads.

    Each call returns a future that takes `.result()` or `await`. Calls take effect in the order in which they
    were made, and each at most once. Arrays that were passed in may be reused at once, except for `out`.

    Args:
        url: `LocalCluster.url`, or the shards' Redis URL, with `#job=ID` if they have a `--job-id`.
        id: The name by which barriers and other clients know this one. By default, a random one.
        transport: "auto" takes shared memory or TCP, and says so if it has to use Redis streams instead.
        connect_timeout: Seconds to wait for a shard to appear, at the start or after its death.
        request_timeout: Seconds after which a call is sent again, unless the shard says that it is busy.
        retries: How often a call is sent again.
        handlers: By message type, as for `on_message`. They are in place before any message can arrive.
    """

    def __init__(
        self,
        url: str,
        *,
        id: str | int | None = None,
        transport: Transport = "auto",
        connect_timeout: float = 60.0,
        request_timeout: float = 30.0,
        retries: int = 3,
        handlers: Mapping[str, Handler] | None = None,
    ) -> None:
        self.id = secrets.token_hex(4) if id is None else str(id)
        if not re.fullmatch(r"[\w.-]{1,64}", self.id, re.ASCII):
            raise InputError(f"a client's id is up to 64 letters, digits, '.', '_' and '-', not {id!r}")
        timeouts = {"connect_timeout": connect_timeout, "request_timeout": request_timeout}
        settings = ClientSettings.parse({"transport": transport, "retries": retries, **timeouts})
        self._handlers = dict(handlers or {})
        self._dispatcher = Dispatcher(open_session(access_at(url), self.id, settings, self._handlers))
        self._submit, self._shards = self._dispatcher.submit, self._dispatcher.session.shards
        atexit.register(self.close)

    @classmethod
    def from_job(cls, job: Location, **options: Any) -> Self:
        """Read the sparse tables of a running job, named by its file or its run folder."""
        return cls(url_of(access_of_job(os.fspath(job))), **options)

    @property
    def num_servers(self) -> int:
        return self._shards.count

    @property
    def carriers(self) -> list[str | None]:
        """What carries the calls to each shard. None, until a broken connection is next needed."""
        return [connection.carrier for connection in self._shards.connections]

    def shard_of(self, keys: KeysLike) -> Indices:
        """The shard that holds each key."""
        own = arrays.as_keys(keys)
        return partitions_of(own.reshape(-1)).reshape(own.shape) % self.num_servers

    def table(self, name: str) -> Future[Table]:
        return self._submit(lambda session: session.catalog.table(name))

    @_call
    def create_sparse_table(
        self,
        /,
        name: str,
        dim: int | None = None,
        *,
        schedule: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Future[Table]:
        """`settings` are those of `[tables.NAME]`. A table that exists with the same ones is fine."""
        self._check_writable()
        if dim is not None:
            settings["dim"] = dim
        definition = checks.sparse_definition(name, settings, schedule)
        return self._submit(lambda session: session.catalog.create(definition))

    @_call
    def pull_sparse(
        self, name: str, keys: KeysLike, *, out: "ArrayLike | None" = None, training: bool = True
    ) -> "Future[torch.Tensor]":
        """The rows, in the shape of `keys` and then `dim`. Without `training`, unknown keys stay unknown."""
        if training:
            self._check_writable(" Pull with training=False.")
        arrays.expect_tensors()
        buffer = None if out is None else OutputBuffer(out)
        pull = sparse.RowPull.of(name, arrays.as_keys(keys), bool(training), buffer)
        return self._submit(pull, pull.keys.nbytes)

    @_call
    def push_sparse_param(self, name: str, keys: KeysLike, values: ArrayLike) -> Future[None]:
        """Set rows' weights, creating the rows where needed."""
        self._check_writable()
        push = sparse.RowPush(name, keys, values, "values")
        push.as_weights(self._shards)
        return self._submit(push, push.size)

    @_call
    def push_sparse_gradient(
        self,
        name: str,
        keys: KeysLike,
        grads: ArrayLike,
        *,
        shows: "ArrayLike | None" = None,
        clicks: "ArrayLike | None" = None,
        lr_factor: float = 1.0,
        shard: int | None = None,
    ) -> Future[None]:
        """Step each key once, with the sum of its gradients. With `shard`, all keys must be that shard's."""
        self._check_writable()
        push = sparse.RowPush(name, keys, grads, "grads")
        push.as_gradients(self._shards, shows, clicks, checks.number("lr_factor", lr_factor))
        if shard is not None:
            push.check_owner(shard, self.num_servers)
        return self._submit(push, push.size)

    @_call
    def pull_geo_param(self, name: str) -> Future[sparse.ChangedRows]:
        """The rows that anyone has pushed to since this client last asked. The first time, all rows."""
        self._check_writable()
        arrays.expect_tensors()
        return self._submit(lambda session: sparse.pull_changes(session, name))

    @_call
    def create_dense_table(
        self,
        /,
        name: str,
        size: int,
        *,
        optimizer: str = "sgd",
        schedule: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Future[Table]:
        """`size` zeros, stepped by a class of torch.optim with these arguments, or by "sum"."""
        self._check_writable()
        definition = checks.dense_definition(name, size, optimizer, arguments, schedule)
        return self._submit(lambda session: session.catalog.create(definition))

    @_call
    def pull_dense(
        self, name: str, out: "Arrays | None" = None, *, start: int = 0, stop: int | None = None
    ) -> Future[Any]:
        """The table or a range of it: as a flat tensor, or into a tensor, or into several in turn."""
        arrays.expect_tensors()
        outputs = None if out is None else [OutputBuffer(each) for each in arrays.as_list(out)]
        is_one = out is None or hasattr(out, "dtype")
        first, last = checks.count("start", start), None if stop is None else checks.count("stop", stop)

        async def pull(session: Session) -> Any:
            tensors = await dense.pull(session, name, outputs, first, last)
            return tensors[0] if is_one else tensors

        return self._submit(pull)

    @_call
    def push_dense_param(self, name: str, values: Arrays, *, start: int | None = None) -> Future[None]:
        """Set the whole table, or the elements from `start` on, from a tensor or from several in turn."""
        self._check_writable()
        flat = dense.flatten(values, f"a value for table {name!r}")
        first = None if start is None else checks.count("start", start)
        return self._submit(lambda session: dense.push_weights(session, name, flat, first), flat.nbytes)

    @_call
    def push_dense_gradient(self, name: str, grads: Arrays, *, lr_factor: float = 1.0) -> Future[None]:
        """Take one step of the table's optimizer."""
        self._check_writable()
        flat = dense.flatten(grads, f"a gradient for table {name!r}")
        factor = checks.number("lr_factor", lr_factor)
        return self._submit(lambda session: dense.push_gradient(session, name, flat, factor), flat.nbytes)

    @_call
    def save(
        self,
        path: Location,
        table: str | None = None,
        mode: SaveMode = "checkpoint",
        *,
        threshold: float = 0.0,
        overwrite: bool = True,
    ) -> Future[str]:
        """Have the shards write one table or all into a folder, whose absolute name is the result.

        A "checkpoint" holds everything. A "base" holds the weights of the rows that score at least
        `threshold`, and a "delta" what has changed or gone since the last base or delta. Without
        `overwrite`, it replaces only a save that every shard's tables have grown from.
        """
        self._check_writable()
        folder, least = checks.absolute(path), checks.number("threshold", threshold)
        if checks.choice("mode", mode, get_args(SaveMode)) == "checkpoint" and least:
            raise InputError("a checkpoint holds every row; threshold is for a base or a delta")
        return self._submit(lambda session: saves.save(session, folder, table, mode, least, overwrite))

    @_call
    def load(self, paths: Location | Sequence[Location], table: str | None = None) -> Future[None]:
        """Replace tables with a checkpoint, a base and its deltas, or a run's. A failure changes nothing."""
        self._check_writable()
        folders = tuple(map(checks.absolute, [paths] if isinstance(paths, str | os.PathLike) else paths))
        if not folders:
            raise InputError("name a folder to load")
        folders = tuple(map(saves.newest_checkpoint_if_run, folders))
        return self._submit(lambda session: saves.load(session, folders, table))

    @_call
    def clear(self, table: str | None = None) -> Future[None]:
        """Make one table or all as they were when created."""
        self._check_writable()
        return self._submit(lambda session: saves.clear(session, table))

    @_call
    def shrink(self, table: str | None = None, threshold: float | None = None) -> Future[int]:
        """Decay the rows' counts, and remove those that score too low. The result is how many."""
        self._check_writable()
        least = None if threshold is None else checks.number("threshold", threshold)
        return self._submit(lambda session: maintenance.shrink(session, table, least))

    @overload
    def stat(self, table: str) -> Future[Stat]: ...
    @overload
    def stat(self, table: None = None) -> Future[dict[str, Stat]]: ...
    def stat(self, table: str | None = None) -> Future[Any]:
        """One table's size, or those of all by name."""
        return self._submit(lambda session: maintenance.stat(session, table))

    def export_table(self, name: str, path: Location) -> Future[int]:
        """Write a .parquet or .safetensors file from this process. The result is the number of rows."""
        target = checks.absolute(path)
        return self._submit(lambda session: export.export(session, name, target))

    def flush(self) -> Future[None]:
        """Resolves after all earlier calls but barriers. It fails with any error that nobody has seen.

        In a handler it does not wait for messages, which may themselves be waiting for that handler.
        """
        return self._dispatcher.flush(background=not DEPTH.get())

    @_call
    def barrier(
        self,
        table: str,
        kind: BarrierKind = "send",
        *,
        members: int,
        timeout: float = 600.0,
        silence: float = 10.0,
    ) -> Future[None]:
        """Resolves when `members` clients, less those that left, are here with their earlier calls done.

        The others take this client for dead once it has sent no heartbeat for `silence` seconds.
        """
        self._check_writable()
        own = {"client": self.id, "member": self._dispatcher.session.mailbox.member}
        arrival = checks.message(
            Arrive, table=table, kind=kind, members=members, timeout=timeout, silence=silence, **own
        )
        known = self.table(table)

        async def arrive(session: Session) -> None:
            known.result()
            await session.arrive(arrival)

        return self._submit(arrive, ordering="background" if kind == "leave" else "detached")

    @_call
    def push_global_step(self, batches: int = 1) -> Future[int]:
        """Add to the count that drives the tables' schedules. The result is the new count."""
        self._check_writable()
        by = checks.count("batches", batches)
        return self._submit(lambda session: maintenance.advance_step(session, by))

    def on_message(self, kind: str, handler: Handler) -> None:
        """Answer messages of this type with `handler(sender, value)`, which runs in another thread."""
        self._handlers[kind] = handler

    @_call
    def send_to_client(self, to: str | int, kind: str, value: Any = None) -> Future[Any]:
        """Resolves to what the other client's handler for this type returns."""
        self._check_writable()
        body, depth = pack(value), DEPTH.get()
        return self._submit(
            lambda session: session.mailbox.send(str(to), str(kind), body, depth),
            len(body),
            ordering="background",
        )

    def start_profiler(self) -> Future[None]:
        return self._submit(maintenance.start_profiler)

    def stop_profiler(self) -> Future[list[Timing]]:
        """The shards' time since `start_profiler`, by operation and table, the longest first."""
        return self._submit(maintenance.stop_profiler)

    @_call
    def stop_servers(self) -> Future[None]:
        """End every shard's process. What was not saved is gone."""
        self._check_writable()
        return self._submit(maintenance.stop_servers)

    def close(self) -> None:
        """Wait for the calls that were made, as `flush` does, and disconnect."""
        atexit.unregister(self.close)
        try:
            if self._dispatcher.is_open:
                self.flush().result()
        finally:
            self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:  # The error in hand matters more than the calls that are still waiting.
            self._dispatcher.close()
        self.close()

    def _check_writable(self, fix: str = "") -> None:
        if self._shards.in_job:
            raise InputError(f"these tables belong to a job, and only its own steps may change them.{fix}")
