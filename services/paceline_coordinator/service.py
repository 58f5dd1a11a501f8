"""The coordinator service: it takes the lease, leads one generation after another, and ends the job."""

import asyncio
import time
from contextlib import suppress

from paceline.base.errors import JobError, PacelineError, error_for
from paceline.base.events import Event, announce, warn
from paceline.base.tasks import at_most, first
from paceline.bus import leader_lease as lease
from paceline.bus.membership import HEARTBEAT_SECONDS
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.config.job import AnyJob, Job
from paceline.dashboard.trackers.following import BackgroundTrackers, wanted_trackers
from paceline.service.resume import resume
from paceline.service.service import Service
from paceline.wire.message import Outgoing
from paceline.wire.messages.members import Checkpoint, Finish, Scale, Stop
from paceline.wire.messages.shards import Report
from paceline.wire.messages.training import Answer
from paceline_coordinator.generation import GenerationRunner
from paceline_coordinator.job_state import Controls, JobState
from paceline_coordinator.members import Members
from paceline_coordinator.monitor.event_forwarding import EventForwarder
from paceline_coordinator.monitor.monitor import Monitor
from paceline_coordinator.monitor.tensorboard import check_installed
from paceline_coordinator.monitor.web import Dashboard
from paceline_coordinator.protocol.actions import Regroup
from paceline_coordinator.protocol.recovery_history import RecoveryHistory
from paceline_coordinator.run_folder_io import FolderThread

_FINISH_SECONDS = 5.0
_TRACKER_SECONDS = 20.0


class Coordinator:
    def __init__(self, service: Service, job: AnyJob) -> None:
        self._service = service
        self._job = job
        self._members, self._disk = Members(service), FolderThread(RunFolder(job.out))
        self._controls, self._state = Controls(), JobState()
        self._state.accepting = {"trainer", "params"} if job.train.accept_new_arithmetic else set()
        self._history = RecoveryHistory(job.replicas.params)
        self._dashboard = Dashboard(self._members, self._disk.folder)
        service.add_pages = self._dashboard.add_to
        service.gauges.append(self._dashboard.gauges)
        self._events = EventForwarder(service.bus, self._show_on_dashboard)
        self._is_stopping = False
        self._summary_at_start: Summary | None = None

    async def run(self) -> None:
        if self._job.watch.tensorboard:
            check_installed()
        wanted_trackers(self._job.watch)
        await self._disk.run(self._disk.folder.check_usable)
        pins = await self._disk.run(self._disk.folder.read_pins)
        if pins and isinstance(self._job, Job):  # A refusal must leave the run as it was.
            await self._disk.run(resume, self._job, self._disk.folder, pins)
        self._summary_at_start = await self._disk.run(self._disk.folder.read_summary)
        if self._summary_at_start:
            await self._disk.run(self._disk.folder.check_can_go_on)
        await self._members.membership.catch_up(self._service.bus)
        self._service.ready()
        await first(
            self._lead_or_stand_by(),
            self._read_inbox(),
            self._halt_when_leaving(),
            self._events.forward(),
            self._members.membership.watch(self._service.bus),
        )

    def _show_on_dashboard(self, event: Event) -> None:
        if monitor := self._dashboard.monitor:
            monitor.on_event(event)

    async def _read_inbox(self) -> None:
        async for delivery in self._service.inbox():
            match delivery.message:
                case Answer() | Report():
                    if self._members.listener:
                        self._members.listener(delivery.message)
                case Stop():
                    self._is_stopping = True
                    self._controls.halting.set()
                case Checkpoint():
                    self._controls.wants_checkpoint = True
                case Scale(replicas=replicas):
                    if "params" in replicas:
                        self._history.shards_wanted = self._job.replicas.with_processes(replicas).params
                case _:
                    self._service.refuse(delivery)

    async def _halt_when_leaving(self) -> None:
        await self._service.leaving.wait()
        self._controls.halting.set()
        await asyncio.Future()

    async def _lead_or_stand_by(self) -> None:
        service = self._service
        while True:
            service.grace = 0.0
            await self._stand_by()
            was_running = any(beat.generation for beat in self._members.membership.known())
            if was_running:
                self._state.accepting.clear()
            service.grace = service.options.checkpoint_seconds  # The shards may be about to go too.
            self._dashboard.monitor = monitor = Monitor(
                self._members, self._disk.folder, self._state, self._job, lambda: self._dashboard.is_watched()
            )
            self._trackers = BackgroundTrackers(self._disk.folder, self._job.watch)
            try:
                if await first(
                    self._lead(monitor, was_running), lease.keep(service.bus, service.member), monitor.run()
                ):
                    return
            finally:
                self._dashboard.monitor = None
                self._trackers.abandon()
                await lease.give_up(service.bus, service.member)
            warn(f"{service.member} has lost the lease to another coordinator")

    async def _stand_by(self) -> None:
        service, membership = self._service, self._members.membership
        holder, gone = None, ""
        while (now_holding := await lease.take(service.bus, service.member, gone)) != service.member:
            if now_holding != holder and membership.is_live(now_holding):
                holder = now_holding
                announce(Event(f"{service.member} stands by while {holder} leads job {service.bus.job_id!r}"))
            gone = now_holding if membership.departure(now_holding) else ""
            await membership.changed(0 if gone else HEARTBEAT_SECONDS)

    async def _lead(self, monitor: Monitor, was_running: bool) -> bool | None:
        """Returns True when there is nothing more for this process to do."""
        while not await self._has_ended_meanwhile():
            runner = GenerationRunner(self._members, self._disk, self._controls, self._state, self._history)
            try:
                summary = await runner.serve(self._job, is_checked=was_running or bool(self._state.run))
            except Regroup as reason:
                announce(reason.event)
                if await lease.take(self._service.bus, self._service.member) != self._service.member:
                    return None
                continue
            except PacelineError as error:
                if not runner.generation:
                    raise
                summary = runner.summary("stopped").failed_with(error)
            if summary.state == "stopped" and not self._is_stopping:
                return True
            if await runner.is_newest():
                with suppress(OSError):
                    summary = await self._disk.run(self._disk.folder.with_findings, summary, self._job.train)
                summary = await monitor.conclude(summary)
                await asyncio.to_thread(self._trackers.finish, summary.state, _TRACKER_SECONDS)
                await self._end(summary, runner.generation)
                return True
        return True

    async def _has_ended_meanwhile(self) -> bool:
        """While this coordinator was frozen or cut off."""
        summary = await self._disk.run(self._disk.folder.read_summary)
        if summary in (None, self._summary_at_start):
            return False
        announce(Event("the job has ended under another coordinator"))
        return True

    async def _end(self, summary: Summary, generation: int) -> None:
        """Members are told even if the summary cannot be written, as on a full disk."""
        try:
            await self._disk.run(self._disk.folder.write_summary, summary)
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
        membership, deadline = self._members.membership, time.monotonic() + _FINISH_SECONDS
        await self._events.flush_to_bus()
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
