"""Carries out what a `RestartPolicy` decides: starts processes, notices their ends, and kills them.

Its caller says how a process is started, and runs this loop, with whatever else an exit means to it:

    while True:
        child = await supervisor.next_exit()
        if error := supervisor.handle_exit(child):
            ...
"""

import asyncio
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from paceline.base.errors import JobError, PacelineError, error_for
from paceline.base.tasks import at_most
from paceline.launch.supervision.child_processes import ChildProcesses, Process, describe_exit
from paceline.launch.supervision.error_file import read_error_file
from paceline.launch.supervision.restart_policy import ProcessSlot, RestartPolicy

_LONGEST_WAIT_SECONDS = 60.0
_EXIT_POLL_SECONDS = 0.05


@dataclass(eq=False)
class SupervisedProcess:
    slot: ProcessSlot
    member: str
    process: Process
    log: Path | None = None
    """None if it writes to this process's output, as in a container."""
    error_file: Path | None = None
    unpack_folder: str = ""
    """Where the user's code was unpacked. Errors leave it out, so that they show the user's own paths."""
    is_retired: bool = False

    @property
    def crash(self) -> str | None:
        """How it ended, unless that was in good order."""
        return describe_exit(self.process.returncode) if self.process.returncode else None

    def reported_error(self) -> PacelineError | None:
        error = self.error_file and read_error_file(self.error_file)
        return error_for(error.exit_status, str(error).replace(self.unpack_folder, "")) if error else None

    def explain_exit(self) -> str:
        how = describe_exit(self.process.returncode)
        if not self.log:
            return f"{how}; see its container's log"
        return f"{how}. Its log ends with:\n{self.log.read_bytes()[-2000:].decode(errors='replace').rstrip()}"


class Supervisor:
    """It looks at its processes when `wake` is called, so call that on a timer, or `wake_on_sigchld` once."""

    def __init__(
        self,
        policy: RestartPolicy,
        start: Callable[[ProcessSlot], SupervisedProcess],
        say: Callable[[str], object],
        group: ChildProcesses | None = None,
    ) -> None:
        """With the `group` in which `start` spawns, it also keeps that group's guard alive."""
        self.policy = policy
        self.running: list[SupervisedProcess] = []
        self._start, self._say, self._group = start, say, group
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    def wake_on_sigchld(self) -> None:
        """For the main thread only. uvloop's `add_signal_handler` refuses this signal."""
        loop = asyncio.get_running_loop()
        signal.signal(signal.SIGCHLD, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(self.wake))
        signal.siginterrupt(signal.SIGCHLD, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})

    async def next_exit(self) -> SupervisedProcess:
        """Supervise until a process ends. Its slot is not filled again before `handle_exit`."""
        while True:
            self._woken.clear()
            for child in self.running:
                if child.process.poll() is not None:
                    self.running.remove(child)
                    return child
            if self._group:
                self._group.keep_guarded()
            now = time.monotonic()
            self._retire_and_kill(now)
            for slot in self.policy.take_due(now):
                self.running.append(self._start(slot))
            async with at_most(min(self.policy.next_deadline(now) - time.monotonic(), _LONGEST_WAIT_SECONDS)):
                await self._woken.wait()

    def handle_exit(self, child: SupervisedProcess, delay: float = 0.0) -> PacelineError | None:
        """Returns why its slot is given up, if it is. With `delay`, a restart is late and not announced."""
        slot, status, error = child.slot, child.process.returncode, child.reported_error()
        decision = self.policy.note_exit(slot, status, time.monotonic() + delay, has_error=bool(error))
        if decision == "give up":
            summary = f"{slot.name} ended {slot.exits} times with no progress in between"
            return error or JobError(f"{summary}; the last time it {child.explain_exit()}")
        if decision == "restart" and not delay:
            self._say(f"{slot.name} {describe_exit(status)}; starting it again")
        return None

    async def terminate(self, seconds: float) -> None:
        """Start nothing more, send SIGTERM to every process, and wait at most this long for their ends."""
        self.policy.stop()
        for child in self.running:
            child.process.terminate()
        async with at_most(seconds):
            while any(child.process.poll() is None for child in self.running):
                await asyncio.sleep(_EXIT_POLL_SECONDS)

    def kill(self, spare: str | None = None) -> None:
        """Kill every process, but those of the service `spare`."""
        for child in self.running:
            if child.slot.service != spare:
                child.process.kill()
                child.process.wait()

    def _retire_and_kill(self, now: float) -> None:
        """Ask the processes that are no longer wanted to leave, and kill those that stay frozen."""
        for child in self.running:
            if not (child.is_retired or self.policy.is_wanted(child.slot)):
                child.is_retired = True
                child.process.terminate()
            if child.process.returncode is None and self.policy.frozen_seconds < math.inf:
                is_frozen = psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED
                if self.policy.note_frozen(child.slot, is_frozen, now):
                    self._say(f"{child.slot.name} has been frozen for {self.policy.frozen_seconds:.0f} s")
                    child.process.kill()


def on_stop_signals(handler: Callable[[int], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, handler, number)
