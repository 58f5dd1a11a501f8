"""The params service in a job: carries the coordinator's orders to the shard, and its reports back."""

import asyncio
import logging
import time
from collections.abc import Iterator

import torch

from paceline.base.errors import JobError, PacelineError
from paceline.base.tasks import at_most, first
from paceline.bus import leader_lease as lease
from paceline.bus.bus import Envelope
from paceline.checkpoint.saver import Saver
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.service.admission import Admission
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.tables.dense.arithmetic_check import describe_environment, optimizer_bits
from paceline.tables.dense.portable_sqrt import use_portable_sqrt
from paceline.tables.sparse.update_rule import Rules
from paceline.transport.listener import ShardListener
from paceline.transport.rpc_server import RpcServer
from paceline.wire.message import Message
from paceline.wire.messages.admission import Admit, Arithmetic
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.members import TableShare
from paceline.wire.messages.shards import (
    Apply,
    AskFolded,
    Damaged,
    Dismiss,
    Fence,
    Fill,
    Filled,
    Load,
    Order,
    Save,
)
from paceline_params.job.read_only_tables import ReadOnlyTables
from paceline_params.job.shard_thread import ShardThread, warm_up
from paceline_params.job.trainer_requests import TrainerRequests

log = logging.getLogger(__name__)

_CHECKPOINT_WAIT_SECONDS = 8.0
"""How long a leaving shard waits for the coordinator to start a checkpoint."""


async def main(service: Service, rules: Rules) -> None:
    with ShardListener(service) as listener:
        await JobShardService(service, ShardThread(listener.endpoint, rules)).run(listener)


class JobShardService:
    def __init__(self, service: Service, thread: ShardThread) -> None:
        self._service, self._thread, self._shard = service, thread, thread.shard
        service.tables = self._table_sizes
        self._server = RpcServer(service, ReadOnlyTables(thread), TrainerRequests(thread, self._report))
        self._saver = Saver(service.member, thread.snapshot, self._report)
        self._admission = Admission(service, self._known_bits)
        self._coordinator: str | None = None
        self._loaded: tuple[Load, Message] | None = None
        self._filling: tuple[Fill, asyncio.Task[Filled]] | None = None
        self._is_dismissed = False

    async def run(self, listener: ShardListener) -> None:
        await self._thread.run(warm_up)
        self._service.grace = self._service.options.checkpoint_seconds
        self._service.ready()
        await first(self._server.run(listener, self._on_order), self._leave())

    async def _on_order(self, envelope: Envelope, order: Order) -> None:
        if order.generation > self._shard.generation:  # It begins only after the work that is queued.
            await self._thread.run(self._shard.admit, order.generation)
        if self._service.admit(order.generation) and (answer := await self._execute(order)):
            await (self._service.bus.reply(envelope, answer) if envelope.reply_to else self._report(answer))

    async def _known_bits(self, order: Admit) -> Arithmetic:
        use_portable_sqrt()
        bits = await self._thread.run(
            optimizer_bits, order.plan.optimizer.name, device := torch.device("cpu")
        )
        return Arithmetic(bits=bits, environment=describe_environment(device))

    async def _execute(self, order: Order) -> Message | None:
        match order:
            case Admit():
                return await self._admission.answer(order)
            case Fence():
                self._coordinator = order.coordinator
                return self._shard.state()
            case Load():
                if self._loaded is None or self._loaded[0] != order:
                    self._loaded = (order, await self._load(order))
                return self._loaded[1]
            case Fill() if self._loaded and self._loaded[0].generation == order.generation:
                if self._filling is None or self._filling[0] != order:
                    self._filling = order, asyncio.create_task(self._fill(self._loaded[0], order))
                return self._filling[1].result() if self._filling[1].done() else None
            case AskFolded():
                return await self._thread.run(self._shard.folded)
            case Apply():
                with span("apply", order.position.step):
                    return await self._thread.run_timed(self._shard.apply, order)
            case Save():
                return await self._saver.save(order)
            case Dismiss():
                self._is_dismissed = True
        return None

    async def _load(self, order: Load) -> Message:
        try:
            await self._thread.run(self._thread.load, order)
        except DamagedCheckpoint as damage:
            return Damaged(**dict(self._shard.state()), cause=str(damage))
        except PacelineError as error:
            return Failed.of(error)
        except (OSError, MemoryError, OverflowError) as error:
            return Failed.of(JobError(f"{self._service.member} cannot load its shard: {error!r}"))
        log.info("holding shard %d of %d at step %d", order.seat.index, order.seat.count, order.position.step)
        return self._shard.state()

    async def _fill(self, load: Load, order: Fill) -> Filled:
        report = Filled(shard=self._service.member, generation=order.generation, step=order.position.step)
        try:
            await self._thread.fill(load, order)
        except (PacelineError, OSError, MemoryError) as error:
            report = report.model_copy(update={"problem": str(error) or repr(error)})
        await self._report(report)
        return report

    async def _report(self, report: Message) -> None:
        if self._coordinator:
            await self._service.bus.send(self._coordinator, report)

    async def _leave(self) -> None:
        """After SIGTERM the coordinator sees `leaving`, commits a checkpoint, and sends `Dismiss`."""
        await self._service.leaving.wait()
        deadline = time.monotonic() + _CHECKPOINT_WAIT_SECONDS
        while self._shard.slot and not self._is_dismissed:
            if time.monotonic() > deadline and not await self._is_commit_coming():
                log.warning("leaving although no coordinator has confirmed a checkpoint")
                return
            await asyncio.sleep(0.05)

    async def _is_commit_coming(self) -> bool:
        async with at_most(_CHECKPOINT_WAIT_SECONDS):
            has_coordinator = await lease.holder(self._service.bus) is not None
            return has_coordinator and self._saver.has_begun(self._shard.position.step)
        return False

    def _table_sizes(self) -> Iterator[TableShare]:
        """For the dashboard and /metrics. It only reads counts, so it need not be on the shard's thread."""
        slot, dense, sparse = self._shard.slot, self._shard.table, self._shard.sparse
        if not slot:
            return
        if dense and dense.part.size:
            elements = sum(piece.stop - piece.start for piece in dense.part.pieces)
            yield TableShare(name=None, shard=slot.index, rows=elements, bytes=dense.part.size)
        for name, table in sparse.by_name.items():
            yield TableShare(name=name, shard=slot.index, rows=table.store.count, bytes=table.bytes)
