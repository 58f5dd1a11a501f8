"""A job's head, which keeps its processes running until the coordinator has written the summary.

Beside supervising, it records the job's status, shows its progress, and passes on requests to stop or scale.
"""

import asyncio
import signal
import socket
import time
from contextlib import suppress

from paceline.base.errors import PacelineError, error_for
from paceline.base.tasks import at_most, first
from paceline.bus import keys
from paceline.bus import leader_lease as lease
from paceline.bus.bus import Bus
from paceline.bus.heartbeats import HeartbeatSender, announce_departure
from paceline.bus.membership import Membership
from paceline.checkpoint.launch_record import MemberStatus, members_of
from paceline.checkpoint.run_folder import Summary
from paceline.config.grace_period import checkpoint_seconds
from paceline.config.launch import SERVICES
from paceline.launch.nodes.placement import describe_replicas, spares_warning
from paceline.launch.service_commands import LAUNCHER
from paceline.launch.supervision.supervisor import SupervisedProcess, Supervisor, on_stop_signals
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.members import Finish, Notice, Scale, Stop
from paceline.wire.messages.nodes import Logged
from paceline.wire.messages.training import Progress
from paceline_launcher.display import Display
from paceline_launcher.nodes.joined_nodes import JoinedNodes
from paceline_launcher.nodes.launch_recorder import LaunchRecorder
from paceline_launcher.nodes.service_starter import ServiceStarter

_REPORT_SECONDS = 0.5
_INSTRUCT_SECONDS = 1.0
_REMIND_SECONDS = 5.0
_NEEDED_TO_STOP = ("redis", "coordinator")


class HeadNode:
    def __init__(
        self,
        bus: Bus,
        supervisor: Supervisor,
        starter: ServiceStarter,
        recorder: LaunchRecorder,
        display: Display,
        joined: JoinedNodes | None,
    ) -> None:
        self.signal: int | None = None
        self._bus, self._supervisor, self._policy, self._starter = bus, supervisor, supervisor.policy, starter
        self._recorder, self._folder, self._display, self._joined = recorder, recorder.folder, display, joined
        self._membership = Membership()
        self._initial_shards = self._policy.replicas["params"]
        self._departures: asyncio.Queue[SupervisedProcess] = asyncio.Queue()
        self._has_instruction = asyncio.Event()
        self._stopping, self._skipping_checkpoint = asyncio.Event(), asyncio.Event()
        self._error: PacelineError | None = None
        self._progress: dict[str, object] = {}

    async def run(self) -> Summary:
        on_stop_signals(self._on_signal)
        self._supervisor.wake_on_sigchld()
        summary = await first(self._supervise(), self._use_bus())
        async with at_most(2):
            await self._bus.sweep()
        return summary.model_copy(update={"restarts": self._policy.restarts})

    def announce_replicas(self, changed: dict[str, int]) -> None:
        counts = {service: count for service, count in self._policy.replicas.items() if service != "redis"}
        self._starter.set_replicas(counts)
        self._display.say(f"running {describe_replicas(counts)} for {self._folder.location}")
        if warning := spares_warning(changed.get("trainer", 0), self._starter.job.train):
            self._display.say(warning)

    async def _supervise(self) -> Summary:
        try:
            summary = await first(self._handle_exits(), self._time_out_stop(), self._record_status())
        finally:
            self._supervisor.kill(spare="redis")
        if self._error and summary.state == "stopped":
            summary = summary.failed_with(self._error)
        if self._joined:
            is_preempted = summary.state == "stopped" and self.signal in (signal.SIGTERM, signal.SIGHUP)
            state = "preempted" if is_preempted else summary.state
            await self._joined.dismiss(state, summary.error, self._membership)
        return summary

    async def _handle_exits(self) -> Summary:
        while True:
            child = await self._supervisor.next_exit()
            service = child.slot.service
            if service != "redis":
                self._departures.put_nowait(child)
            if child.process.returncode >= 0 or service == "coordinator":
                with suppress(OSError):
                    if summary := await asyncio.to_thread(self._folder.read_summary):
                        return summary
            if error := self._supervisor.handle_exit(child):
                if not self._progress or service in (*_NEEDED_TO_STOP, "params"):
                    return self._own_summary().failed_with(error)
                self._stop(error)  # The shards hold steps that are worth a checkpoint first.

    async def _time_out_stop(self) -> Summary:
        await self._stopping.wait()
        async with at_most(checkpoint_seconds(self._starter.job.launch.grace_seconds)):
            await self._skipping_checkpoint.wait()
        self._display.say("stopped without a new checkpoint")
        return self._own_summary()

    def _own_summary(self) -> Summary:
        """For an end that the coordinator had no part in. The run stands at its last checkpoint."""
        return Summary(state="stopped", steps=self._folder.checkpoints.last_sound_step())

    async def _record_status(self) -> Summary:
        while True:
            own = {child.member: _as_member(child) for child in self._supervisor.running}
            heard = {each.id: each for each in members_of(self._membership) if each.service != LAUNCHER}
            fields = {
                "state": "running" if self._progress else "pending",
                "members": list((own | heard).values()),
                "replicas": self._policy.replicas,
                "restarts": self._policy.restarts,
                **self._progress,
            }
            if self._recorder.is_outdated_by(fields):
                await asyncio.to_thread(self._recorder.renew, **fields)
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
            *([self._joined.publish(), self._watch_remote_services(self._joined)] if self._joined else []),
        )
        raise AssertionError("these tasks never return")

    async def _watch_remote_services(self, joined: JoinedNodes) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            absent = [name for name in self._policy.remote_services if not self._membership.live(name)]
            if error := joined.note_absent(absent, time.monotonic()):
                self._stop(error)

    async def _announce_departures(self) -> None:
        """This lets a killed trainer's batch go to another at once, with no timeout."""
        while True:
            child = await self._departures.get()
            await announce_departure(self._bus, child.member, child.crash)

    async def _instruct_coordinator(self) -> None:
        """Over and over, since coordinators and Redis come and go. A new one knows only the job file."""
        while True:
            if coordinator := await lease.holder(self._bus):
                scale = Scale(replicas={"params": self._policy.replicas["params"] or 1})
                await self._bus.send(coordinator, Stop() if self._stopping.is_set() else scale, keep=1000)
            is_urgent = self._stopping.is_set() or self._policy.replicas["params"] != self._initial_shards
            async with at_most(_INSTRUCT_SECONDS if is_urgent else _REMIND_SECONDS):
                await self._has_instruction.wait()
            self._has_instruction.clear()

    async def _read_inbox(self) -> None:
        async for delivery in self._bus.consume(LAUNCHER):
            match delivery.message:
                case Stop():
                    self._stop()
                case Scale(replicas=asked) if asked.keys() <= set(SERVICES):
                    if (before := self._policy.replicas) != before | asked:
                        self._policy.scale(asked)
                        self.announce_replicas(asked)
                        self._has_instruction.set()
                        self._supervisor.wake()
                case Failed(cause=cause, exit_status=status):
                    self._stop(error_for(status, cause))
                case Logged(log=name, text=text) if "." in name:
                    with suppress(OSError), (self._recorder.logs / f"{name}.log").open("ab") as file:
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
                case Progress(line=line, total_steps=total_steps):
                    self._progress = {"step": line["step"], "loss": line["loss"]}
                    self._policy.note_step(line["step"])
                    self._display.show_step(line, total_steps)

    def _on_signal(self, number: int) -> None:
        if self.signal == number == signal.SIGINT:
            self._skipping_checkpoint.set()
        self.signal = number
        self._stop(hint=" (Ctrl-C again to skip it)" if number == signal.SIGINT else "")

    def _stop(self, error: PacelineError | None = None, hint: str = "") -> None:
        self._error = self._error or error
        if not self._stopping.is_set():
            self._stopping.set()
            self._policy.stop(_NEEDED_TO_STOP)
            self._has_instruction.set()
            self._display.say(f"stopping, after a checkpoint{hint}")


def _as_member(child: SupervisedProcess) -> MemberStatus:
    """Until its own heartbeat says more. Redis sends none."""
    service, host, pid = child.slot.service, socket.gethostname(), child.process.pid
    member = MemberStatus(service=service, id=child.member, host=host, pid=pid)
    return member if service == "redis" else member.model_copy(update={"state": "starting"})
