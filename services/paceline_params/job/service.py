"""The params service: carries the coordinator's orders to the shard, and its reports back."""

import asyncio
import logging
import time
from contextlib import suppress

from paceline.base.errors import JobError, MessageError, PacelineError
from paceline.base.tasks import first
from paceline.bus import leader_lease as lease
from paceline.bus.bus import Envelope
from paceline.checkpoint.saver import Saver
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.tables.sparse.rule import Rules
from paceline.transport.listener import ShardListener
from paceline.transport.rpc_server import RpcServer
from paceline.wire.message import Message
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import Declined, Request
from paceline.wire.messages.shards import (
    Apply,
    AskFolded,
    Damaged,
    Dismiss,
    Endpoint,
    Fence,
    Load,
    Order,
    Save,
)
from paceline_params.job.read_only_tables import ReadOnlyTables
from paceline_params.job.shard_thread import ShardThread
from paceline_params.job.table_sizes import shares_of
from paceline_params.job.trainer_requests import TrainerRequests

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 8.0
"""How long a leaving shard waits for the coordinator to start a checkpoint."""


async def main(service: Service, rules: Rules) -> None:
    with ShardListener(service) as listener:
        await JobShardService(service, listener.endpoint, rules).run(listener)


class JobShardService:
    def __init__(self, service: Service, endpoint: Endpoint, rules: Rules) -> None:
        self._service = service
        self._worker = ShardThread(endpoint, rules)
        self._shard = self._worker.shard
        service.tables = lambda: shares_of(self._shard)
        self._desk = RpcServer(service.bus, ReadOnlyTables(self._worker))
        self._traffic = TrainerRequests(self._desk, self._worker, self._report)
        self._saver = Saver(service.member, self._worker.snapshot, self._report)
        self._coordinator: str | None = None
        self._loaded: tuple[int, Message] | None = None
        self._dismissed = asyncio.Event()

    async def run(self, listener: ShardListener) -> None:
        await self._worker.warm_up()
        self._service.grace = self._service.options.checkpoint_seconds
        self._service.ready()
        await first(self._read_inbox(), listener.accept(self._traffic.converse), self._leave())

    async def _read_inbox(self) -> None:
        async for delivery in self._service.inbox():
            try:
                await self._answer(delivery)
            except MessageError as error:
                self._service.bus.refuse(str(error))
                await self._service.bus.reply(delivery, Declined(reason=str(error)))

    async def _answer(self, delivery: Envelope) -> None:
        message = delivery.message
        if isinstance(message, Request):
            await self._service.bus.reply(delivery, await self._traffic.on_bus(message))
        elif not isinstance(message, Order):
            if not self._desk.on_bus(delivery):
                self._service.refuse(delivery)
        elif await self._admit(message.generation) and (answer := await self._obey(message)):
            await (self._service.bus.reply(delivery, answer) if delivery.reply_to else self._report(answer))

    async def _admit(self, generation: int) -> bool:
        """A new generation begins only after the work that the shard has in hand."""
        if generation > self._shard.generation:
            await self._worker.run(self._shard.admit, generation)
        return self._service.admit(generation)

    async def _obey(self, order: Order) -> Message | None:
        match order:
            case Fence():
                self._coordinator = order.coordinator
                return self._shard.state()
            case Load():
                if self._loaded is None or self._loaded[0] != order.generation:
                    self._loaded = (order.generation, await self._load(order))
                return self._loaded[1]
            case AskFolded():
                return await self._worker.run(self._shard.folded)
            case Apply():
                with span("apply", order.position.step):
                    return await self._worker.timed(self._shard.apply, order)
            case Save():
                return await self._saver.save(order)
            case Dismiss():
                self._dismissed.set()
        return None

    async def _load(self, order: Load) -> Message:
        try:
            await self._worker.run(self._worker.load, order)
        except DamagedCheckpoint as damage:
            return Damaged(**dict(self._shard.state()), cause=str(damage))
        except PacelineError as error:
            return Failed.of(error)
        except (OSError, MemoryError, OverflowError) as error:
            return Failed.of(JobError(f"{self._service.member} cannot load its shard: {error!r}"))
        log.info("holding shard %d of %d at step %d", order.seat.index, order.seat.count, order.position.step)
        return self._shard.state()

    async def _report(self, report: Message) -> None:
        if self._coordinator:
            await self._service.bus.send(self._coordinator, report)

    async def _leave(self) -> None:
        """After SIGTERM the coordinator sees `leaving`, commits a checkpoint, and sends `Dismiss`."""
        await self._service.leaving.wait()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._shard.seat and not self._dismissed.is_set():
            if time.monotonic() > deadline and not await self._is_commit_coming():
                log.warning("leaving although no coordinator has confirmed a checkpoint")
                return
            await asyncio.sleep(0.05)

    async def _is_commit_coming(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                is_led = await lease.holder(self._service.bus) is not None
                return is_led and self._saver.has_begun(self._shard.position.step)
        return False
