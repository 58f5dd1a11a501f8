"""Keeps some of a job's services running on a machine that is not its head.

It follows whichever head answers at the job's address. Each time that one starts anew, so do the services
here, from the bundle that it offers. The head decides when the job is over.
"""

import asyncio
import re
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from paceline.base.errors import InputError, JobError, PacelineError
from paceline.base.tasks import at_most, first
from paceline.base.terminal import echo
from paceline.bus import keys
from paceline.bus.access import Access
from paceline.bus.bus import Bus
from paceline.bus.heartbeats import HeartbeatSender, announce_departure
from paceline.config.job import Job
from paceline.launch.child_processes import ChildProcesses
from paceline.launch.join_info import SECRET, JoinInfo
from paceline.launch.service_commands import LAUNCHER
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.nodes import HeadState, Logged
from paceline.wire.messages.training import Progress
from paceline_launcher.display import Display
from paceline_launcher.joined_nodes import read_bundle, read_head
from paceline_launcher.log_tail import Tails
from paceline_launcher.processes import FROZEN_SECONDS, Children, Setup, on_signals
from paceline_launcher.restart_policy import Slots, describe_exit, listed

_LISTEN_SECONDS = 0.25
_LEAVE_SECONDS = 0.05
_COMPLAIN_SECONDS = 30.0
_DISMISSAL_SECONDS = 5.0
"""A service that left in good order has most likely heard of the job's end before this node has."""
_LINES_KEPT = 10_000


@dataclass(frozen=True)
class Role:
    share: Callable[[Job], dict[str, int]]
    """How many of each service to run."""
    patience: float
    """How many seconds to wait for a head."""
    is_needed: bool
    """Whether a scheduler has placed it. An error here then ends the job, and not just this node."""
    http: socket.socket | None = None
    """For the probes of its one service."""


class Follower:
    def __init__(
        self, bus: Bus, access: Access, invite: JoinInfo, role: Role, family: ChildProcesses
    ) -> None:
        self.signal: int | None = None
        self._bus, self._access, self._invite, self._role, self._family = bus, access, invite, role, family
        self._heartbeats = HeartbeatSender(bus, LAUNCHER)
        self._signalled = asyncio.Event()
        self._children: Children | None = None
        self._unsent = Tails(family.folder)
        self._host = re.sub(r"[^\w-]", "_", socket.gethostname(), flags=re.ASCII)

    async def run(self) -> HeadState | None:
        """Returns the head's last word, or None after a signal."""
        on_signals(self._on_signal)
        echo = [Tails(self._family.folder).echo()] if self._role.is_needed else []
        return await first(self._follow(), self._leave(), *echo)

    async def _follow(self) -> HeadState | None:
        head = await self._hear(None)
        try:
            return await first(self._serve_from(head), self._heartbeats.beat())
        finally:
            await self._announce(self._heartbeats.heartbeat.member)

    async def _serve_from(self, head: HeadState) -> HeadState:
        while head.state in ("running", "preempted"):
            if head.state == "running":
                head = await first(self._hear(head), self._work(head))
            else:
                echo("the head was preempted; waiting for its return", flush=True)
                head = await self._hear(head)
        return head

    async def _hear(self, known: HeadState | None) -> HeadState:
        """Returns when the head has something else to say."""
        heard = time.monotonic()
        complain_at = heard + 3
        while True:
            if (head := await self._ask()) and head != known:
                return head
            if head:
                heard, complain_at = time.monotonic(), time.monotonic() + 10
            elif time.monotonic() - heard > self._role.patience:
                raise JobError(
                    f"no head has answered at {self._invite} for {self._role.patience:.0f} s. "
                    "Either the job is over, or this machine cannot reach that address."
                )
            elif time.monotonic() > complain_at:
                complain_at += _COMPLAIN_SECONDS
                echo(f"waiting for the head at {self._invite}", flush=True)
            await asyncio.sleep(_LISTEN_SECONDS)

    async def _ask(self) -> HeadState | None:
        try:
            async with at_most(3):
                return await read_head(self._bus)
        except InputError as error:
            raise InputError(f"{error}\nThis machine must have the same {SECRET} as the head.") from None
        return None

    async def _work(self, head: HeadState) -> NoReturn:
        bundle = await read_bundle(self._bus, head, self._access.secret or "")
        slots = Slots(share := self._role.share(bundle.job))
        sockets = dict.fromkeys(share, self._role.http.fileno()) if self._role.http else {}
        setup = Setup(self._access, self._family.folder, sockets, listen=self._invite.listen)
        self._children = children = Children(self._family, setup, bundle.job, bundle)
        self._heartbeats.update(ready=True)
        try:
            with Display(bundle.job.train) as display:
                display.say(f"running {listed(share)} for {self._invite}")
                await first(
                    self._watch(children, slots, display),
                    self._count_steps(slots, display),
                    self._send_logs(),
                )
        finally:
            children.kill_services()
            async with at_most(2):
                for child in children.reap():
                    await self._announce(child.member)
                await self._send_new_lines()
            self._heartbeats.update(ready=False)
        raise AssertionError("these tasks never return")

    async def _watch(self, children: Children, slots: Slots, display: Display) -> NoReturn:
        while True:
            for child in children.reap():
                status = child.process.returncode
                child.slot.note_exit(status, time.monotonic())
                await self._announce(child.member, describe_exit(status) if status else None)
                if self.signal:
                    continue
                if error := children.fatal_error(child, slots):
                    await self._fail(error)
                elif status:
                    display.say(f"{child.slot.name} {describe_exit(status)}; starting it again")
                else:
                    child.slot.not_before += _DISMISSAL_SECONDS
            children.tend(slots, lambda _: not self.signal)
            for child in children.kill_frozen():
                display.say(f"{child.slot.name} has been frozen for {FROZEN_SECONDS:.0f} s")
            await children.changed()

    async def _announce(self, member: str, crash: str | None = None) -> None:
        """Redis may be gone with the head."""
        async with at_most(1):
            await announce_departure(self._bus, member, crash)

    async def _fail(self, error: PacelineError) -> NoReturn:
        if not self._role.is_needed:
            raise error
        while True:
            await self._bus.send(LAUNCHER, Failed.of(error))
            await asyncio.sleep(1)

    async def _count_steps(self, slots: Slots, display: Display) -> None:
        async for delivery in self._bus.follow(keys.EVENTS, await self._bus.entry_id(), _LISTEN_SECONDS):
            if isinstance(delivery.message, Progress):
                slots.note_step(delivery.message.line["step"])
                if not self._role.is_needed:
                    display.show_step(delivery.message.line)

    async def _send_logs(self) -> NoReturn:
        while True:
            await asyncio.sleep(1)
            await self._send_new_lines()

    async def _send_new_lines(self) -> None:
        for name, text in self._unsent.read():
            await self._bus.send(LAUNCHER, Logged(log=f"{name}.{self._host}", text=text), keep=_LINES_KEPT)

    async def _leave(self) -> None:
        """A shard that is asked to leave has a checkpoint committed first."""
        await self._signalled.wait()
        if children := self._children:
            for child in children.running:
                child.process.terminate()
            async with at_most(children.checkpoint_seconds):
                while any(child.process.poll() is None for child in children.running):
                    await asyncio.sleep(_LEAVE_SECONDS)

    def _on_signal(self, number: int) -> None:
        self.signal = number
        self._signalled.set()
