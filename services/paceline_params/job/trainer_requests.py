"""Answers trainers, on direct connections and on the bus."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from paceline.base.errors import MessageError
from paceline.channel.connection import Connection
from paceline.channel.memory import attach, reuse_freed_memory
from paceline.service.spans import span
from paceline.tables.dense.half_precision import narrowed
from paceline.tables.dense.table import DenseTable
from paceline.transport.rpc_server import RpcServer
from paceline.wire.message import Message
from paceline.wire.messages.calls import Call, Window
from paceline.wire.messages.parameters import (
    PIECE_BYTES,
    Accepted,
    Declined,
    Pull,
    PullChanges,
    Pulled,
    PullRows,
    Push,
    Request,
    Share,
    Shared,
    Upload,
    Write,
)
from paceline.wire.messages.shards import Report
from paceline_params.job.shard_thread import ShardThread

_ABANDONED_SECONDS = 60.0


@dataclass
class _Upload:
    buffer: memoryview
    pieces: dict[int, int] = field(default_factory=dict)
    heard: float = 0.0


class TrainerRequests:
    def __init__(
        self, desk: RpcServer, worker: ShardThread, report: Callable[[Report], Awaitable[None]]
    ) -> None:
        self._desk = desk
        self._worker = worker
        self._shard = worker.shard
        self._report = report
        self._uploads: dict[str, _Upload] = {}
        self._uploads_for = 0

    async def on_bus(self, request: Request) -> Message:
        reuse_freed_memory()
        table = self._shard.open_table(request)
        if isinstance(table, Declined):
            return table
        if self._uploads_for != request.generation:
            self._uploads, self._uploads_for = {}, request.generation
        match request:
            case Pull() if request.stop - request.start <= PIECE_BYTES:
                return Pulled(version=self._shard.position.batches, data=bytes(_pulled(table, request)))
            case PullRows() | PullChanges():
                return await self._worker.timed(self._shard.pull_rows, request)
            case Write():
                return await self._worker.run(self._shard.write, request)
            case Upload():
                return self._take_upload(table, request)
            case Push(upload=str(upload)):
                return await self._push_upload(table, request, upload)
        raise MessageError(f"this {type(request).__name__} cannot travel on the bus")

    async def converse(self, connection: Connection) -> None:
        """A request that is declined ends the connection, so that its payload need not be read."""
        shared: memoryview | None = None
        while True:
            request, size = await connection.receive(idle=True)
            if isinstance(request, Call | Window):
                return await self._desk.converse(connection, (request, size))
            if not isinstance(request, Request):
                raise MessageError(f"{type(request).__name__} is not a request")
            table = self._shard.open_table(request)
            if isinstance(table, Declined):
                return await connection.send(table)
            start, stop = table.part.offset, table.part.offset + table.part.moving_size
            match request:
                case Share() if not size:
                    shared, weights = attach(request.gradients), self._worker.weights
                    await connection.send(
                        Shared(weights=weights.ref if weights and shared is not None else None)
                    )
                case Pull() if not size:
                    await connection.send(
                        Pulled(version=self._shard.position.batches), _pulled(table, request)
                    )
                case PullRows() | PullChanges() if not size:
                    await connection.send(await self._worker.timed(self._shard.pull_rows, request))
                case Write() if not size:
                    await connection.send(await self._worker.run(self._shard.write, request))
                case Push(shared=True) if shared is not None and not size:
                    await self._push(request, shared[start:stop], connection.send)
                case Push(shared=False) if size <= stop - start:
                    await self._push_payload(connection, request, size)
                case _:
                    raise MessageError(f"{type(request).__name__} with a payload of {size:,} bytes")
            del table  # An idle connection must not keep a replaced table alive.

    async def _push_payload(self, connection: Connection, push: Push, size: int) -> None:
        pool = self._shard.pool
        buffer = pool.take()
        if len(buffer) < size:
            raise ConnectionAbortedError("the shard was loaded anew")
        await connection.read_into(buffer[:size])
        await self._push(push, buffer[:size], connection.send)
        pool.give_back(buffer)

    def _take_upload(self, table: DenseTable, upload: Upload) -> Accepted:
        if upload.offset + len(upload.data) > table.part.moving_size:
            raise MessageError("an upload reaches past the end of the shard")
        now, name = time.monotonic(), upload.upload
        if name not in self._uploads:
            recent = (each for each in self._uploads.items() if now - each[1].heard < _ABANDONED_SECONDS)
            self._uploads = {**dict(recent), name: _Upload(self._shard.pool.take())}
        held = self._uploads[name]
        held.buffer[upload.offset : upload.offset + len(upload.data)] = upload.data
        held.pieces[upload.offset], held.heard = len(upload.data), now
        return Accepted()

    async def _push_upload(self, table: DenseTable, push: Push, name: str) -> Accepted | Declined:
        held, pool = self._uploads.pop(name, _Upload(memoryview(b""))), self._shard.pool
        if sum(held.pieces.values()) != (size := narrowed(table.part, push.narrow).moving_size):
            return Declined(reason="the upload is incomplete")
        answer = await self._take(push, held.buffer[:size])
        if held.pieces:
            pool.give_back(held.buffer)
        await self._report_fold()
        return answer

    async def _push(
        self, push: Push, pushed: memoryview, answer: Callable[[Message], Awaitable[None]]
    ) -> None:
        await answer(await self._take(push, pushed))
        await self._report_fold()

    async def _take(self, push: Push, pushed: memoryview) -> Accepted | Declined:
        with span("fold", push.step + 1):
            return await self._worker.timed(self._shard.push, push, pushed)

    async def _report_fold(self) -> None:
        if folded := await self._worker.run(self._shard.folded):
            await self._report(folded)


def _pulled(table: DenseTable, pull: Pull) -> memoryview:
    if not pull.start <= pull.stop <= table.part.size:
        raise MessageError(f"bytes {pull.start} to {pull.stop} are not within the shard's {table.part.size}")
    return table.memory[pull.start : pull.stop]
