"""Answers trainers' pulls and pushes. `RpcServer` brings them from either carrier."""

from collections.abc import Awaitable, Callable

from paceline.base.errors import MessageError
from paceline.service.spans import span
from paceline.tables.dense.half_precision import narrowed
from paceline.transport.payloads import NO_PAYLOAD, Reply
from paceline.transport.rpc_server import PushLayout
from paceline.wire.messages.parameters import Declined, Pull, Pulled, Push, Request, Share, Shared, Write
from paceline.wire.messages.shards import Report
from paceline_params.job.shard_thread import ShardThread


class TrainerRequests:
    def __init__(self, thread: ShardThread, report: Callable[[Report], Awaitable[None]]) -> None:
        self._thread, self._shard, self._report = thread, thread.shard, report

    def admit(self, request: Request) -> PushLayout | Declined:
        pool = self._shard.pool  # It is read first, since the shard's thread may be loading another table.
        if isinstance(table := self._shard.open_table(request), Declined):
            return table
        pushed = narrowed(table.part, request.narrow if isinstance(request, Push) else None)
        return PushLayout(pool, table.part.offset, pushed.moving_size)

    async def handle(self, request: Request, payload: memoryview = NO_PAYLOAD) -> Reply:
        match request:
            case Push():
                with span("fold", request.step + 1):
                    return await self._thread.run_timed(self._shard.push, request, payload), NO_PAYLOAD
            case Pull():
                return self._pull(request)
            case Write():
                return await self._thread.run(self._shard.write, request), NO_PAYLOAD
            case Share():
                return Shared(weights=weights.ref if (weights := self._thread.weights) else None), NO_PAYLOAD
        return await self._thread.run_timed(self._shard.pull_rows, request), NO_PAYLOAD

    async def after_push(self) -> None:
        if folded := await self._thread.run(self._shard.folded):
            await self._report(folded)

    def _pull(self, pull: Pull) -> Reply:
        if isinstance(table := self._shard.open_table(pull), Declined):
            return table, NO_PAYLOAD
        memory = table.averaged or NO_PAYLOAD if pull.averaged else table.memory
        if not pull.start <= pull.stop <= (size := min(table.part.size, len(memory))):
            raise MessageError(f"bytes {pull.start} to {pull.stop} are not within the shard's {size}")
        return Pulled(version=self._shard.position.batches), memory[pull.start : pull.stop]
