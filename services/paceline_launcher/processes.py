"""A launch's processes: starts them into their slots, and finds out when and why they end."""

import asyncio
import math
import secrets
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from paceline.base.address import Address
from paceline.base.errors import JobError, PacelineError, error_for
from paceline.base.tasks import at_most
from paceline.bus.access import Access
from paceline.bus.heartbeats import new_member_id
from paceline.checkpoint.launch_record import MemberStatus
from paceline.config.grace_period import checkpoint_seconds
from paceline.config.job import Job
from paceline.config.launch import SERVICES
from paceline.config.load import dump_job
from paceline.launch.child_processes import ChildProcesses, Process
from paceline.launch.exit_report import read_last_words
from paceline.launch.job_bundle import Bundle
from paceline.launch.redis_server import PrivateRedis
from paceline.launch.service_commands import command_of
from paceline_launcher.restart_policy import Slot, Slots, describe_exit

JOB_FILE = "job.toml"
FROZEN_SECONDS = 60.0
"""A process that has been stopped for this long is killed, so that the job cannot wait for it for ever."""
_LONGEST_WAIT_SECONDS = 60.0

_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # A recipe that iterates over a set must do so alike in every trainer.
    "PYTHONUNBUFFERED": "1",
}


@dataclass
class Child:
    slot: Slot
    member: str
    process: Process
    is_retired: bool = False
    frozen_since: float | None = None

    def as_member(self) -> MemberStatus:
        state = "ready" if self.slot.service == "redis" else "starting"
        host = socket.gethostname()
        return MemberStatus.model_validate(
            {
                "service": self.slot.service,
                "id": self.member,
                "host": host,
                "pid": self.process.pid,
                "state": state,
            }
        )


@dataclass(frozen=True)
class Setup:
    access: Access
    logs: Path
    sockets: Mapping[str, int]
    """By service, the descriptor of a socket on which its processes serve HTTP. It outlives them."""
    redis: PrivateRedis | None = None
    listen: str | None = None
    advertise: str | None = None
    """For direct connections from other machines."""


def on_signals(handler: Callable[[int], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, handler, number)


def on_child_signal(handler: Callable[[], None]) -> None:
    """Whenever a child ends, freezes or thaws. uvloop's `add_signal_handler` refuses this signal."""
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGCHLD, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(handler))
    signal.siginterrupt(signal.SIGCHLD, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})


class Children:
    def __init__(self, family: ChildProcesses, setup: Setup, job: Job, bundle: Bundle | None) -> None:
        """With a bundle, the user's code is taken from that, and not from where the job says."""
        self.running: list[Child] = []
        self._family, self._setup, self._job = family, setup, job
        self._news = asyncio.Event()
        self._next_start = math.inf
        on_child_signal(self.wake)
        self._launch = job.launch
        self.checkpoint_seconds = checkpoint_seconds(self._launch.grace_seconds)
        self._job_files = dict.fromkeys(SERVICES, self._write(job, JOB_FILE))
        self._code = family.folder / f"code-{secrets.token_hex(4)}"
        if bundle:
            unpacked = bundle.unpack(self._code)
            self._job_files |= dict.fromkeys(("trainer", "params"), self._write(unpacked, "unpacked.toml"))

    def set_replicas(self, counts: dict[str, int]) -> None:
        """For a coordinator that starts later."""
        replicas = self._job.replicas.model_copy(update=counts)
        self._write(self._job.model_copy(update={"replicas": replicas}), JOB_FILE)

    def tend(self, slots: Slots, may_start: Callable[[Slot], bool]) -> None:
        for child in self.running:
            if not (child.is_retired or slots.is_wanted(child.slot)):
                child.is_retired = True
                child.process.terminate()
        now = time.monotonic()
        for slot in filter(may_start, slots.due(now)):
            self._start(slot)
        self._next_start = slots.next_due(now)

    async def changed(self, latest: float = math.inf) -> None:
        """Wait until there may be something to reap, tend or kill, until `wake`, or until `latest`."""
        overdue = (child.frozen_since + FROZEN_SECONDS for child in self.running if child.frozen_since)
        seconds = min(latest, self._next_start, *overdue) - time.monotonic()
        async with at_most(min(seconds, _LONGEST_WAIT_SECONDS)):
            await self._news.wait()
        self._news.clear()

    def wake(self) -> None:
        self._news.set()

    def _start(self, slot: Slot) -> None:
        member, setup = new_member_id(slot.name), self._setup
        inherit = [setup.sockets[slot.service]] if slot.service in setup.sockets else []
        is_redis = slot.service == "redis"
        command = setup.redis.command if is_redis and setup.redis else self._command(slot.service, member)
        own = self._launch.env
        # A trainer takes the GPU of that number, as under torchrun.
        environment = _ENVIRONMENT | own | setup.access.environment() | {"LOCAL_RANK": str(slot.index)}
        environment |= setup.redis.environment if is_redis and setup.redis else {}
        # A preemption may signal every process, and the checkpoint that it calls for needs Redis.
        deaf_to = {signal.SIGTERM, signal.SIGINT} if is_redis else set()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, deaf_to)
        try:
            process = self._family.spawn(command, environment, self._log(slot), inherit)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.running.append(Child(slot, member, process))
        slot.is_filled = True

    def reap(self) -> list[Child]:
        ended = [child for child in self.running if child.process.poll() is not None]
        self.running = [child for child in self.running if child.process.returncode is None]
        return ended

    def kill_frozen(self) -> Iterator[Child]:
        self._family.keep_guarded()
        now = time.monotonic()
        for child in (each for each in self.running if each.process.returncode is None):
            is_frozen = psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED
            child.frozen_since = (child.frozen_since or now) if is_frozen else None
            if child.frozen_since and now - child.frozen_since > FROZEN_SECONDS:
                child.frozen_since = None
                child.process.kill()
                yield child

    def kill_services(self) -> None:
        for child in self.running:
            if child.slot.service != "redis":
                child.process.kill()
                child.process.wait()

    def fatal_error(self, child: Child, slots: Slots) -> PacelineError | None:
        """Why starting this child again would be of no use."""
        if error := read_last_words(self._last_words(child.member)):
            # The user knows their files by the paths that they had before they travelled.
            return error_for(error.exit_status, str(error).replace(str(self._code), ""))
        if not slots.ends_job(child.slot):
            return None
        tail = self._log(child.slot).read_bytes()[-2000:].decode(errors="replace").rstrip()
        return JobError(
            f"{child.slot.name} ended {child.slot.exits} times while training stood still; the last time it "
            f"{describe_exit(child.process.returncode)}. Its log ends with:\n{tail}"
        )

    def _command(self, service: str, member: str) -> list[str]:
        setup = self._setup
        is_direct = service == "params" or (service, self._job.train.mode) == ("trainer", "allreduce")
        values = {
            "job-id": setup.access.job_id,
            "member": member,
            "last-words": self._last_words(member),
            "checkpoint-seconds": self.checkpoint_seconds,
            "http-socket": setup.sockets.get(service),
            "listen": str(Address(setup.listen)) if is_direct and setup.listen else None,
            # A rank would look the name up here, where it may well stand for loopback.
            "advertise": str(Address(setup.advertise)) if service == "params" and setup.advertise else None,
        }
        flags = [part for name, value in values.items() if value for part in (f"--{name}", value)]
        return command_of(service, "serve", self._job_files[service], *flags)

    def _write(self, job: Job, name: str) -> Path:
        """The services read a copy, so that editing the job file disturbs no restart."""
        draft = self._family.folder / f".{name}"
        draft.write_text(dump_job(job), encoding="utf-8")
        return draft.replace(self._family.folder / name)

    def _last_words(self, member: str) -> Path:
        return self._family.folder / f"{member}.error"

    def _log(self, slot: Slot) -> Path:
        return self._setup.logs / f"{slot.name}.log"
