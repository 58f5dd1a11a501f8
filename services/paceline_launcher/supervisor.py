"""Keeps a job's processes running until its coordinator has written the summary."""

import asyncio
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from paceline.base.errors import PacelineError, error_for
from paceline.base.tasks import at_most, first
from paceline.bus import keys
from paceline.bus import leader_lease as lease
from paceline.bus.bus import Bus
from paceline.bus.heartbeats import HeartbeatSender, announce_departure
from paceline.bus.membership import Membership
from paceline.checkpoint.launch_record import members_of
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.config.launch import SERVICES
from paceline.launch.service_commands import LAUNCHER
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.members import Finish, Notice, Scale, Stop
from paceline.wire.messages.nodes import Logged
from paceline.wire.messages.training import Progress
from paceline_launcher.display import Display
from paceline_launcher.joined_nodes import Crew
from paceline_launcher.launch_recorder import LaunchRecorder
from paceline_launcher.processes import FROZEN_SECONDS, Child, Children, on_signals
from paceline_launcher.restart_policy import Slots, describe_exit

_REPORT_SECONDS = 0.5
_INSTRUCT_SECONDS = 1.0
_REMIND_SECONDS = 5.0
_ESSENTIAL = ("redis", "coordinator")
"""What it takes to stop in good order."""


class Supervisor:
    def __init__(
        self,
        bus: Bus,
        folder: RunFolder,
        slots: Slots,
        children: Children,
        record: LaunchRecorder,
        display: Display,
        on_scale: Callable[[dict[str, int]], None],
        crew: Crew | None,
    ) -> None:
        self.restarts = 0
        self.signal: int | None = None
        self._bus, self._folder, self._slots, self._children = bus, folder, slots, children
        self._record, self._display, self._on_scale, self._crew = record, display, on_scale, crew
        self._membership = Membership()
        self._filed_shards = slots.replicas["params"]
        self._departures: asyncio.Queue[tuple[str, str | None]] = asyncio.Queue()
        self._instruction = asyncio.Event()
        self._stop_by = math.inf
        self._error: PacelineError | None = None
        self._line: dict[str, object] = {}

    async def run(self) -> Summary:
        on_signals(self._on_signal)
        summary = await first(self._supervise(), self._use_bus())
        async with at_most(2):
            await self._bus.sweep()
        return summary

    async def _supervise(self) -> Summary:
        try:
            summary = await first(self._watch_children(), self._report())
        finally:
            self._children.kill_services()
        if self._error and summary.state == "stopped":
            summary = summary.failed_with(self._error)
        if self._crew:
            is_preempted = summary.state == "stopped" and self.signal in (signal.SIGTERM, signal.SIGHUP)
            await self._crew.dismiss(
                "preempted" if is_preempted else summary.state, summary.error, self._membership
            )
        return summary

    async def _watch_children(self) -> Summary:
        while time.monotonic() < self._stop_by:
            for child in self._children.reap():
                if summary := await self._bury(child):
                    return summary
            self._children.tend(
                self._slots, lambda slot: self._stop_by == math.inf or slot.service in _ESSENTIAL
            )
            for child in self._children.kill_frozen():
                self._display.say(f"{child.slot.name} has been frozen for {FROZEN_SECONDS:.0f} s")
            await self._children.changed(self._stop_by)
        self._display.say("stopped without a new checkpoint")
        return self._own_summary()

    async def _bury(self, child: Child) -> Summary | None:
        """Returns the job's summary if this exit is the job's end."""
        status = child.process.returncode
        if child.slot.service != "redis":
            self._departures.put_nowait((child.member, describe_exit(status) if status else None))
        if status >= 0 or child.slot.service == "coordinator":
            with suppress(OSError):
                if summary := await asyncio.to_thread(self._folder.read_summary):
                    return summary
        if child.is_retired:
            return None
        child.slot.note_exit(status, time.monotonic())
        if error := self._children.fatal_error(child, self._slots):
            if not self._line or child.slot.service in (*_ESSENTIAL, "params"):
                return self._own_summary().failed_with(error)
            self._error = self._error or error  # The shards hold steps that are worth a checkpoint first.
            self._stop()
        if self._stop_by == math.inf:
            self.restarts += 1
            self._display.say(f"{child.slot.name} {describe_exit(status)}; starting it again")
        return None

    def _own_summary(self) -> Summary:
        """For an end that the coordinator had no part in. The run stands at its last checkpoint."""
        return Summary(state="stopped", steps=self._folder.checkpoints.last_sound_step())

    async def _report(self) -> Summary:
        while True:
            own = {child.member: child.as_member() for child in self._children.running}
            heard = {each.id: each for each in members_of(self._membership) if each.service != LAUNCHER}
            fields = {
                "state": "running" if self._line else "pending",
                "members": list((own | heard).values()),
                "replicas": self._slots.replicas,
                "restarts": self.restarts,
                **self._line,
            }
            if self._record.is_outdated_by(fields):
                await asyncio.to_thread(self._record.renew, **fields)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _use_bus(self) -> Summary:
        heartbeats = HeartbeatSender(self._bus, LAUNCHER, LAUNCHER)
        heartbeats.update(ready=True)
        await first(
            heartbeats.beat(),
            self._membership.watch(self._bus, _REPORT_SECONDS),
            self._announce_departures(),
            self._instruct_coordinator(),
            self._read_inbox(),
            self._show_events(),
            *([self._crew.offer(), self._miss_services(self._crew)] if self._crew else []),
        )
        raise AssertionError("these tasks never return")

    async def _miss_services(self, crew: Crew) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            absent = [name for name in self._slots.awaited if not self._membership.live(name)]
            if error := crew.note_absent(absent, time.monotonic()):
                self._error = self._error or error
                self._stop()

    async def _announce_departures(self) -> None:
        """This is what lets a killed trainer's batch be dealt again at once, with no timeout."""
        while True:
            await announce_departure(self._bus, *await self._departures.get())

    async def _instruct_coordinator(self) -> None:
        """Over and over, since coordinators and Redis come and go. A new one knows only the job file."""
        while True:
            if coordinator := await lease.holder(self._bus):
                shards = Scale(replicas={"params": self._slots.replicas["params"]})
                await self._bus.send(coordinator, shards if self._stop_by == math.inf else Stop(), keep=1000)
            is_urgent = self._stop_by < math.inf or self._slots.replicas["params"] != self._filed_shards
            async with at_most(_INSTRUCT_SECONDS if is_urgent else _REMIND_SECONDS):
                await self._instruction.wait()
            self._instruction.clear()

    async def _read_inbox(self) -> None:
        async for delivery in self._bus.consume(LAUNCHER):
            match delivery.message:
                case Stop():
                    self._stop()
                case Scale(replicas=asked) if asked.keys() <= set(SERVICES):
                    if (before := self._slots.replicas) != before | asked:
                        self._slots.scale(asked)
                        self._on_scale(asked)
                        self._instruction.set()
                        self._children.wake()
                case Failed(cause=cause, exit_status=status):
                    self._error = self._error or error_for(status, cause)
                    self._stop()
                case Logged(log=name, text=text) if "." in name:
                    with suppress(OSError), (self._record.logs / f"{name}.log").open("ab") as file:
                        file.write(text)
                case Finish():
                    pass  # The summary says the same, and cannot be lost.
                case other:
                    self._bus.refuse(f"the launcher has no use for this {type(other).__name__}")

    async def _show_events(self) -> None:
        async for delivery in self._bus.follow(keys.EVENTS):
            match delivery.message:
                case Notice(text=text):
                    self._display.say(text)
                case Progress(line=line):
                    self._line = {"step": line["step"], "loss": line["loss"]}
                    self._slots.note_step(line["step"])
                    self._display.show_step(line)

    def _on_signal(self, number: int) -> None:
        is_repeat, self.signal = self.signal == number == signal.SIGINT, number
        if is_repeat:
            self._stop_by = 0.0
            self._children.wake()
        else:
            self._stop(" (Ctrl-C again to skip it)" if number == signal.SIGINT else "")

    def _stop(self, hint: str = "") -> None:
        if self._stop_by == math.inf:
            self._stop_by = time.monotonic() + self._children.checkpoint_seconds
            self._instruction.set()
            self._children.wake()
            self._display.say(f"stopping, after a checkpoint{hint}")
