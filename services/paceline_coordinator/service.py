"""The coordinator service: it takes the lease, leads one generation after another, and ends the job."""

import asyncio
import logging
import time

from paceline.base.errors import JobError, PacelineError, error_for
from paceline.base.tasks import at_most, first
from paceline.bus import leader_lease as lease
from paceline.bus.membership import HEARTBEAT_SECONDS
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.config.job import Job
from paceline.service.resume import resume
from paceline.service.service import Service
from paceline.wire.message import Outgoing
from paceline.wire.messages.members import Checkpoint, Finish, Scale, Stop
from paceline.wire.messages.shards import Report
from paceline.wire.messages.training import Answer
from paceline_coordinator.context import Context
from paceline_coordinator.generation import Term
from paceline_coordinator.monitor.log_forwarding import LogForwarder
from paceline_coordinator.monitor.monitor import Monitor
from paceline_coordinator.monitor.tensorboard import check_installed
from paceline_coordinator.monitor.web import Dashboard
from paceline_coordinator.protocol.actions import Regroup

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 5.0


class Coordinator:
    def __init__(self, service: Service, job: Job) -> None:
        self._service = service
        self._job = job
        self._context = Context(service, RunFolder(job.out), job.replicas.params)
        self._dashboard = Dashboard(self._context)
        service.add_pages = self._dashboard.add_to
        service.gauges.append(self._dashboard.gauges)
        self._notices = LogForwarder(service.bus, self._overhear)
        self._is_stopping = False
        self._summary_at_start: Summary | None = None

    async def run(self) -> None:
        context = self._context
        if self._job.watch.tensorboard:
            check_installed()
        await context.on_disk(context.folder.check_usable)
        if pins := await context.on_disk(context.folder.read_pins):  # A refusal must leave the run as it was.
            await context.on_disk(resume, self._job, context.folder, pins)
        self._summary_at_start = await context.on_disk(context.folder.read_summary)
        if self._summary_at_start:
            await context.on_disk(context.folder.check_can_go_on)
        await context.membership.catch_up(self._service.bus)
        self._service.ready()
        await first(
            self._take_turns(),
            self._read_inbox(),
            self._halt_when_leaving(),
            self._notices.forward(),
            context.membership.watch(self._service.bus),
        )

    def _overhear(self, record: logging.LogRecord, text: str) -> None:
        if monitor := self._dashboard.monitor:
            monitor.hear(record, text)

    async def _read_inbox(self) -> None:
        context = self._context
        async for delivery in self._service.inbox():
            match delivery.message:
                case Answer() | Report():
                    if context.listener:
                        context.listener(delivery.message)
                case Stop():
                    self._is_stopping = True
                    context.halting.set()
                case Checkpoint():
                    context.wants_checkpoint = True
                case Scale(replicas=replicas):
                    context.shards_wanted = replicas.get("params", context.shards_wanted)
                case _:
                    self._service.refuse(delivery)

    async def _halt_when_leaving(self) -> None:
        await self._service.leaving.wait()
        self._context.halting.set()
        await asyncio.Future()

    async def _take_turns(self) -> None:
        service = self._service
        while True:
            service.grace = 0.0
            await self._stand_by()
            self._context.was_running = any(beat.generation for beat in self._context.membership.known())
            service.grace = service.options.checkpoint_seconds  # The shards may be about to go too.
            self._dashboard.monitor = monitor = Monitor(self._context, self._job)
            try:
                if await first(self._lead(monitor), lease.keep(service.bus, service.member), monitor.run()):
                    return
            finally:
                self._dashboard.monitor = None
                await lease.give_up(service.bus, service.member)
            log.warning("%s has lost the lease to another coordinator", service.member)

    async def _stand_by(self) -> None:
        service, membership = self._service, self._context.membership
        holder, gone = None, ""
        while (now_holding := await lease.take(service.bus, service.member, gone)) != service.member:
            if now_holding != holder and membership.is_live(now_holding):
                holder = now_holding
                log.info("%s stands by while %s leads job %r", service.member, holder, service.bus.job_id)
            gone = now_holding if membership.departure(now_holding) else ""
            await membership.changed(0 if gone else HEARTBEAT_SECONDS)

    async def _lead(self, monitor: Monitor) -> bool | None:
        """Returns True when there is nothing more for this process to do."""
        while not await self._has_ended_meanwhile():
            term = Term(self._context, self._job)
            try:
                summary = await term.serve()
            except Regroup as reason:
                log.warning("%s", reason)
                if await lease.take(self._service.bus, self._service.member) != self._service.member:
                    return None
                continue
            except PacelineError as error:
                if not term.generation:
                    raise
                summary = term.summary("stopped").failed_with(error)
            if summary.state == "stopped" and not self._is_stopping:
                return True
            if await term.is_newest():
                await self._end(await monitor.conclude(summary), term.generation)
                return True
        return True

    async def _has_ended_meanwhile(self) -> bool:
        """While this coordinator was frozen or cut off."""
        summary = await self._context.on_disk(self._context.folder.read_summary)
        if summary in (None, self._summary_at_start):
            return False
        log.info("the job has ended under another coordinator")
        return True

    async def _end(self, summary: Summary, generation: int) -> None:
        """Members are told even if the summary cannot be written, as on a full disk."""
        try:
            await self._context.on_disk(self._context.folder.write_summary, summary)
        except JobError:
            if not summary.error:
                raise
        finally:
            async with at_most(10):
                await self._dismiss(Finish(generation=generation, state=summary.state))
            self._service.is_last = True
        if summary.error:
            raise error_for(summary.exit_status, summary.error)

    async def _dismiss(self, finish: Finish) -> None:
        membership, deadline = self._context.membership, time.monotonic() + _FAREWELL_SECONDS
        await self._notices.flush_to_bus()
        told = {self._service.member}
        while time.monotonic() < deadline:
            untold = {beat.member for beat in membership.known()} - told
            await self._service.bus.send_all(Outgoing(member, finish) for member in untold)
            told |= untold
            if all(
                beat.member == self._service.member or beat.service == "launcher"
                for beat in membership.live()
            ):
                return
            await membership.changed(HEARTBEAT_SECONDS)
