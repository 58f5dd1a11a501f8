"""A worker node: runs some of a job's services on a machine that is not the job's head.

It follows whichever head answers at the job's address. Each time that a head starts anew, so do the services
here, from the bundle that it publishes. The head decides when the job is over.
"""

import asyncio
import os
import re
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import uvloop

from paceline.base.errors import InputError, JobError, PacelineError
from paceline.base.tasks import at_most, first
from paceline.base.terminal import echo
from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.heartbeats import HeartbeatSender, announce_departure
from paceline.config.grace_period import checkpoint_seconds
from paceline.config.job import AnyJob
from paceline.launch.nodes.join_info import SECRET, JoinInfo
from paceline.launch.nodes.placement import describe_replicas
from paceline.launch.service_commands import LAUNCHER
from paceline.launch.supervision.child_processes import ChildProcesses
from paceline.launch.supervision.restart_policy import RestartPolicy
from paceline.launch.supervision.supervisor import Supervisor, on_stop_signals
from paceline.service.logs import log_format_in, start_logging
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.nodes import HeadState, Logged
from paceline.wire.messages.training import Progress
from paceline_launcher.display import Display, ignore_output_errors
from paceline_launcher.nodes.joined_nodes import read_bundle, read_head
from paceline_launcher.nodes.log_tail import OWN_LOG, LogTailer
from paceline_launcher.nodes.service_starter import ServiceSettings, ServiceStarter

_POLL_SECONDS = 0.25
_COMPLAIN_SECONDS = 30.0
_CLEAN_EXIT_DELAY_SECONDS = 5.0
"""A service that exits with 0 has most likely heard of the job's end before this node has."""
_LINES_KEPT = 10_000


@dataclass(frozen=True)
class NodeSettings:
    info: JoinInfo
    secret: str = field(repr=False)
    share: Callable[[AnyJob], dict[str, int]]
    """How many of each service to run."""
    patience: float
    """How many seconds to wait for a head."""
    is_scheduled: bool
    """Whether a scheduler has placed it. An error here then ends the job, and not just this node."""
    http: socket.socket | None = None
    """For the probes of its one service."""


def run_worker(settings: NodeSettings) -> int:
    """Returns the node's exit status."""

    async def run(group: ChildProcesses) -> int:
        async with settings.info.access(settings.secret).bus() as bus:
            return await WorkerNode(bus, settings, group).run()

    ignore_output_errors()
    with ChildProcesses() as group:
        start_logging(LAUNCHER, LAUNCHER, group.folder / OWN_LOG, log_format_in(os.environ))
        return uvloop.run(run(group))


class WorkerNode:
    def __init__(self, bus: Bus, settings: NodeSettings, group: ChildProcesses) -> None:
        self._bus, self._settings, self._group = bus, settings, group
        self._heartbeats = HeartbeatSender(bus, LAUNCHER)
        self._signals: list[int] = []
        self._signalled = asyncio.Event()
        self._serving: tuple[Supervisor, AnyJob] | None = None
        self._unsent = LogTailer(group.folder)
        self._host = re.sub(r"[^\w-]", "_", socket.gethostname(), flags=re.ASCII)

    async def run(self) -> int:
        on_stop_signals(self._on_signal)
        printing = [LogTailer(self._group.folder).echo()] if self._settings.is_scheduled else []
        if not (head := await first(self._follow_head(), self._leave_on_signal(), *printing)):
            return 128 + self._signals[-1]
        if head.state == "failed" and not self._settings.is_scheduled:
            raise JobError(f"the job has failed: {head.error}")
        echo(f"the job has {head.state}")
        return 0

    async def _follow_head(self) -> HeadState | None:
        head = await self._next_state(None)
        try:
            return await first(self._serve_until_end(head), self._heartbeats.beat())
        finally:
            await self._announce_departure(self._heartbeats.heartbeat.member)

    async def _serve_until_end(self, head: HeadState) -> HeadState:
        while head.state in ("running", "preempted"):
            if head.state == "running":
                head = await first(self._next_state(head), self._run_services(head))
            else:
                echo("the head was preempted; waiting for its return", flush=True)
                head = await self._next_state(head)
        return head

    async def _next_state(self, known: HeadState | None) -> HeadState:
        """Returns when the head's state is another than `known`."""
        heard, url, patience = time.monotonic(), self._settings.info, self._settings.patience
        complain_at = heard + 3
        while True:
            if (head := await self._read_state()) and head != known:
                return head
            if head:
                heard, complain_at = time.monotonic(), time.monotonic() + 10
            elif time.monotonic() - heard > patience:
                raise JobError(
                    f"no head has answered at {url} for {patience:.0f} s. "
                    "Either the job is over, or this machine cannot reach that address."
                )
            elif time.monotonic() > complain_at:
                complain_at += _COMPLAIN_SECONDS
                echo(f"waiting for the head at {url}", flush=True)
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_state(self) -> HeadState | None:
        try:
            async with at_most(3):
                return await read_head(self._bus)
        except InputError as error:
            raise InputError(f"{error}\nThis machine must have the same {SECRET} as the head.") from None
        return None

    async def _run_services(self, head: HeadState) -> NoReturn:
        bundle = await read_bundle(self._bus, head, self._settings.secret)
        info, http, share = self._settings.info, self._settings.http, self._settings.share(bundle.job)
        sockets = dict.fromkeys(share, http.fileno()) if http else {}
        access = info.access(self._settings.secret)
        settings = ServiceSettings(access, self._group.folder, sockets, listen=info.listen)
        starter = ServiceStarter(self._group, settings, bundle.job, bundle)
        with Display(bundle.job.train) as display:
            supervisor = Supervisor(RestartPolicy(share), starter.start, display.say, self._group)
            supervisor.wake_on_sigchld()
            self._serving = supervisor, bundle.job
            self._heartbeats.update(ready=True)
            display.say(f"running {describe_replicas(share)} for {info}")
            try:
                await first(
                    self._handle_exits(supervisor), self._count_steps(supervisor, display), self._send_logs()
                )
            finally:
                supervisor.kill()
                async with at_most(2):
                    for child in supervisor.running:
                        await self._announce_departure(child.member)
                    await self._send_new_lines()
                self._heartbeats.update(ready=False)
        raise AssertionError("these tasks never return")

    async def _handle_exits(self, supervisor: Supervisor) -> NoReturn:
        while True:
            child = await supervisor.next_exit()
            await self._announce_departure(child.member, child.crash)
            delay = 0 if child.crash else _CLEAN_EXIT_DELAY_SECONDS
            if not self._signals and (error := supervisor.handle_exit(child, delay)):
                await self._fail(error)

    async def _announce_departure(self, member: str, crash: str | None = None) -> None:
        async with at_most(1):  # Redis may be gone with the head.
            await announce_departure(self._bus, member, crash)

    async def _fail(self, error: PacelineError) -> NoReturn:
        if not self._settings.is_scheduled:
            raise error
        while True:
            await self._bus.send(LAUNCHER, Failed.of(error))
            await asyncio.sleep(1)

    async def _count_steps(self, supervisor: Supervisor, display: Display) -> None:
        async for delivery in self._bus.follow(keys.EVENTS, await self._bus.entry_id(), _POLL_SECONDS):
            if isinstance(delivery.message, Progress):
                supervisor.policy.note_step(delivery.message.line["step"])
                if not self._settings.is_scheduled:
                    display.show_step(delivery.message.line)

    async def _send_logs(self) -> NoReturn:
        while True:
            await asyncio.sleep(1)
            await self._send_new_lines()

    async def _send_new_lines(self) -> None:
        for name, text in self._unsent.read():
            await self._bus.send(LAUNCHER, Logged(log=f"{name}.{self._host}", text=text), keep=_LINES_KEPT)

    async def _leave_on_signal(self) -> None:
        """A shard that is asked to leave has a checkpoint committed first."""
        await self._signalled.wait()
        if self._serving:
            supervisor, job = self._serving
            await supervisor.terminate(checkpoint_seconds(job.launch.grace_seconds))

    def _on_signal(self, number: int) -> None:
        self._signals.append(number)
        self._signalled.set()
