"""The params service with no job: takes a shard's lease, restores its tables, and serves clients."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import TypeVar

from paceline.base.errors import JobError
from paceline.base.tasks import first
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.service.service import Service
from paceline.tables.sparse.update_rule import Rules
from paceline.transport.listener import ShardListener
from paceline.transport.payloads import DONE, NO_PAYLOAD, Allocator, Reply
from paceline.transport.rpc_server import RpcServer
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Call, SeatHeld
from paceline.wire.messages.shards import ShardSlot
from paceline_params.profiler import ProfiledThread
from paceline_params.standalone.allowed_folders import AllowedFolders
from paceline_params.standalone.barrier_waits import BarrierWaits
from paceline_params.standalone.durable_shard import DurableShard
from paceline_params.standalone.shard import StandaloneShard, TableEntry
from paceline_params.standalone.shard_lease import ShardLease, ShardRecord
from paceline_params.standalone.shutdown_state import ShutdownFolder, StoppedShard

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUICK_FLOATS = 1 << 20
_FOLLOW_SECONDS = 0.1
_STAGED_SECONDS = 3600.0
"""How long staged tables wait for a client that may have died."""


async def main(
    service: Service,
    slot: ShardSlot,
    rules: Rules,
    saves: str | None,
    state: str | None,
    *,
    keeps_journal: bool,
    copies: int,
) -> None:
    service.needs_coordinator = False
    with ShardListener(service) as listener:
        is_private = service.bus.connection.host is None and ip_address(listener.bound.host).is_loopback
        allowed = AllowedFolders.choose(saves, is_private=is_private)
        log.info("clients may save and load %s", f"within {allowed.root}" if allowed.root else "anywhere")
        folder = ShutdownFolder(state or allowed.root or str(Path.cwd()), service.bus.job_id, slot)
        durable = DurableShard(
            StandaloneShard(slot, rules, allowed), folder, service.member, keeps_journal=keeps_journal
        )
        await StandaloneService(service, listener, durable).run(may_be_copy=copies > 1)


class StandaloneService:
    def __init__(self, service: Service, listener: ShardListener, durable: DurableShard) -> None:
        self._durable, shard, folder = durable, durable.shard, durable.folder
        self._service, self._listener, self._shard, self._folder = service, listener, shard, folder
        self._identity = SeatHeld(endpoint=listener.endpoint, seat=shard.slot, in_job=False)
        self._stopped: StoppedShard | None = None
        self._lease = ShardLease(service.bus, shard.slot.index, service.member, self._record)
        self._server, self._barriers = RpcServer(service, self), BarrierWaits(service.bus)
        self._thread, self._lock = ProfiledThread("shard"), asyncio.Lock()

    async def run(self, *, may_be_copy: bool) -> None:
        if may_be_copy:
            await first(self._follow(), self._service.leaving.wait())
            if self._service.leaving.is_set():
                return
        record = await self._lease.read_predecessor()
        stopped, predecessor = await self._run_io(self._folder.read), self._lease.predecessor
        is_current = stopped and (
            stopped.member in (predecessor, record.taking_over) or stopped.journal in record.journals
        )
        if stopped and predecessor and not is_current:
            log.warning("%s is out of date, since another shard has served after it", self._folder.location)
            await self._run_io(self._folder.delete)
        else:
            self._stopped = stopped
        if not (self._stopped and self._durable.written):
            self._durable.written, self._shard.global_step = None, record.global_step
            self._shard.tables = {
                each.name: TableEntry(each, folders=folders) for each, folders in record.tables
            }
        await self._lease.write()
        await first(self._lease.renew_forever(), self._serve())
        if self._server.stopped.is_set():
            await self._run_io(self._folder.delete)
            await self._lease.release()
            log.info("stopped by a client")

    def identity(self) -> SeatHeld:
        return self._identity

    def is_quick(self, call: Call) -> bool:
        if self._lock.locked() or self._durable.is_journal_long:
            return False
        if not isinstance(call, calls.PullSparse | calls.PushSparseGradient):
            return isinstance(call, calls.AdvanceStep)
        config = entry.definition.sparse if (entry := self._shard.tables.get(call.table)) else None
        return bool(config and not config.has_own_rule and call.count * (config.dim + 16) <= _QUICK_FLOATS)

    async def handle(self, call: Call, payload: memoryview, allocate: Allocator) -> Reply:
        if self.is_quick(call):  # It is not worth a change of threads.
            return self._thread.call_timed(self._durable.serve, call, payload, allocate)
        match call:
            case calls.Arrive():
                restarted = self._shard.restart_report(call, call.table)
                return restarted or await self._barriers.arrive(call), NO_PAYLOAD
            case calls.StartProfiler() | calls.StopProfiler():
                return self._thread.start_or_stop_profiler(call)
            case calls.StopServer():
                return DONE
        async with self._lock:
            reply = await self._thread.run_timed(self._durable.serve, call, payload, allocate)
            if self._durable.needs_rewrite_after(call):
                await self._run_io(self._durable.write, self._durable.answers)
        if isinstance(call, calls.StageTables):
            asyncio.get_running_loop().call_later(_STAGED_SECONDS, self._shard.staged.pop, call.change, None)
        if isinstance(call, calls.CreateTable | calls.EndSave | calls.SwapTables):
            await self._lease.write()
        return reply

    async def _follow(self) -> object:
        """As a copy: repeat the journal of the process that is the shard, until that is dead."""
        while not await self._lease.claim_if_free():
            with suppress(DamagedCheckpoint, OSError):  # It has written its tables anew meanwhile.
                if stopped := await self._thread.run(self._folder.read):
                    await self._thread.run(self._durable.catch_up, stopped)
            await asyncio.sleep(_FOLLOW_SECONDS)
        return None

    async def _serve(self) -> None:
        self._service.grace = math.inf  # Whoever sent the signal decides how long the tables may take.
        if stopped := self._stopped:
            await self._run_io(self._durable.catch_up, stopped)
            self._server.calls.restore_answers(self._durable.answers)
            log.info("going on with the tables that %s had when it stopped", stopped.member)
        else:
            await self._run_io(self._shard.restore)
        await self._run_io(self._durable.begin)
        self._stopped = None
        self._service.ready()
        ends = (self._server.stopped.wait(), self._service.leaving.wait())
        await first(self._server.run(self._listener), self._barriers.watch(), *ends)
        if self._shard.tables and not self._server.stopped.is_set():
            await self._write_for_successor()

    async def _write_for_successor(self) -> None:
        await self._lock.acquire()  # For good: the calls under way have ended, and no other may follow.
        await asyncio.sleep(0)
        answers = self._server.calls.last_answers()
        await self._run_io(self._durable.write, answers)
        log.info("the tables are in %s, for the next start of this shard", self._folder.location)

    async def _run_io(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await self._thread.run(work, *arguments)
        except OSError as error:
            raise JobError(f"cannot keep this shard's tables in {self._folder.location}: {error}") from None

    def _record(self) -> ShardRecord:
        tables = tuple((entry.definition, entry.folders) for entry in list(self._shard.tables.values()))
        taking_over = self._stopped.member if self._stopped else None
        journals = tuple(
            each.journal for each in (self._stopped, self._durable.written) if each and each.journal
        )
        return ShardRecord(
            global_step=self._shard.global_step, tables=tables, taking_over=taking_over, journals=journals
        )
