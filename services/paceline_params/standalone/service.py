"""The params service with no job: takes its seat, restores what its predecessor held, and serves clients."""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path
from typing import TypeVar

from paceline.base.errors import JobError
from paceline.base.tasks import first
from paceline.service.service import Service
from paceline.tables.sparse.rule import Rules
from paceline.transport.direct_connection import NOTHING
from paceline.transport.listener import ShardListener
from paceline.transport.rpc_server import Reply, RpcServer
from paceline.transport.shared_window import Room
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Call, SeatHeld
from paceline.wire.messages.shards import ShardSlot
from paceline_params.profiler import Profiler
from paceline_params.sparse_reads import DONE
from paceline_params.standalone.allowed_folders import Bounds
from paceline_params.standalone.barrier_waits import Meetings
from paceline_params.standalone.shard import Held, Holdings
from paceline_params.standalone.shard_lease import SeatKeeper, SeatRecord
from paceline_params.standalone.shutdown_state import StopFolder, StoppedShard

log = logging.getLogger(__name__)

T = TypeVar("T")

_BRIEF_FLOATS = 1 << 20
_STAGED_SECONDS = 3600.0
"""How long staged tables wait for a client that may have died."""


async def main(
    service: Service, seat: ShardSlot, rules: Rules, saves: str | None = None, state: str | None = None
) -> None:
    service.needs_coordinator = False
    with ShardListener(service) as listener:
        is_private = service.bus.connection.host is None and ip_address(listener.bound.host).is_loopback
        bounds = Bounds.choose(saves, is_private=is_private)
        log.info("clients may save and load %s", f"within {bounds.root}" if bounds.root else "anywhere")
        stop_folder = StopFolder(state or bounds.root or str(Path.cwd()), service.bus.job_id, seat)
        await StandaloneService(service, listener, seat, Holdings(seat, rules, bounds), stop_folder).run()


class StandaloneService:
    def __init__(
        self,
        service: Service,
        listener: ShardListener,
        seat: ShardSlot,
        holdings: Holdings,
        stop_folder: StopFolder,
    ) -> None:
        self._service, self._listener = service, listener
        self._seat = SeatHeld(endpoint=listener.endpoint, seat=seat, in_job=False)
        self._holdings, self._stop_folder = holdings, stop_folder
        self._stopped: StoppedShard | None = None
        self._keeper = SeatKeeper(service.bus, seat.index, service.member, self._record)
        self._desk, self._meetings, self._profiler = (
            RpcServer(service.bus, self),
            Meetings(service.bus),
            Profiler(),
        )
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1, "shard")

    async def run(self) -> None:
        record = await self._keeper.inherit()
        self._holdings.global_step = record.global_step
        self._holdings.tables = {each.name: Held(each, folders=folders) for each, folders in record.tables}
        self._stopped = await self._off_loop(self._stop_folder.read)
        if (
            self._stopped
            and self._keeper.predecessor
            and self._stopped.member not in (self._keeper.predecessor, record.taking_over)
        ):
            log.warning(
                "%s is out of date, since another shard has served after it", self._stop_folder.files.location
            )
            await self._off_loop(self._stop_folder.delete)
            self._stopped = None
        await self._keeper.write()
        await first(self._keeper.keep(), self._serve())
        if self._desk.stopped.is_set():
            await self._keeper.give_up()
            log.info("stopped by a client")

    def seat(self) -> SeatHeld:
        return self._seat

    def is_brief(self, call: Call) -> bool:
        if self._turn.locked():
            return False
        if not isinstance(call, calls.PullSparse | calls.PushSparseGradient):
            return isinstance(call, calls.AdvanceStep)
        config = held.definition.sparse if (held := self._holdings.tables.get(call.table)) else None
        return bool(config and not config.has_own_rule and call.count * (config.dim + 16) <= _BRIEF_FLOATS)

    async def carry_out(self, call: Call, payload: memoryview, room: Room) -> Reply:
        match call:
            case calls.Arrive():
                return self._holdings.notice(call, call.table) or await self._meetings.arrive(call), NOTHING
            case calls.StartProfiler():
                self._profiler.start()
            case calls.StopProfiler():
                return self._profiler.stop(), NOTHING
            case _ if not isinstance(call, calls.StopServer):
                return await self._work(call, payload, room)
        return DONE

    async def _serve(self) -> None:
        self._service.grace = math.inf  # Whoever sent the signal decides how long the tables may take.
        if stopped := self._stopped:
            await self._off_loop(self._stop_folder.load, stopped, self._holdings)
            await self._off_loop(self._stop_folder.delete)
            self._desk.remember(stopped.answers)
            log.info("going on with the tables that %s had when it stopped", stopped.member)
        else:
            await self._off_loop(self._holdings.restore)
        self._stopped = None
        self._service.ready()
        await first(
            self._read_inbox(),
            self._listener.accept(self._desk.converse),
            self._meetings.watch(),
            self._desk.stopped.wait(),
            self._service.leaving.wait(),
        )
        if self._holdings.tables and not self._desk.stopped.is_set():
            await self._write_for_successor()

    async def _write_for_successor(self) -> None:
        await self._turn.acquire()  # For good: the calls under way have ended, and no other may follow.
        await asyncio.sleep(0)
        answers = self._desk.last_answers()
        await self._off_loop(self._stop_folder.write, self._service.member, self._holdings, answers)
        log.info("the tables are in %s, for the next start of this shard", self._stop_folder.files.location)

    async def _off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except OSError as error:
            raise JobError(
                f"cannot keep this shard's tables in {self._stop_folder.files.location}: {error}"
            ) from None

    async def _read_inbox(self) -> None:
        async for delivery in self._service.inbox():
            if not self._desk.on_bus(delivery):
                self._service.refuse(delivery)

    async def _work(self, call: Call, payload: memoryview, room: Room) -> Reply:
        work = (self._holdings.serve, call, payload, room)
        if self.is_brief(call):  # It is not worth a change of threads.
            return self._profiler.timed(*work)
        loop = asyncio.get_running_loop()
        async with self._turn:
            reply = await loop.run_in_executor(self._thread, self._profiler.timed, *work)
        if isinstance(call, calls.StageTables):
            loop.call_later(_STAGED_SECONDS, self._holdings.staged.pop, call.change, None)
        if isinstance(call, calls.CreateTable | calls.EndSave | calls.SwapTables):
            await self._keeper.write()
        return reply

    def _record(self) -> SeatRecord:
        tables = tuple((held.definition, held.folders) for held in list(self._holdings.tables.values()))
        return SeatRecord(
            global_step=self._holdings.global_step,
            tables=tables,
            taking_over=self._stopped.member if self._stopped else None,
        )
