"""A run that no scheduler has: that of a launcher, or of services that were started by hand.

Its status comes from the run folder. It is asked over the job's Redis to stop or to scale.
"""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from paceline.base.blocking import run_in_own_loop
from paceline.base.errors import InputError, JobError
from paceline.base.log_suppression import suppress_warnings
from paceline.base.tasks import at_most
from paceline.bus import keys
from paceline.bus import leader_lease as lease
from paceline.bus.access import Access
from paceline.bus.membership import Membership
from paceline.checkpoint.launch_record import Launch, live_launch, members_of, newest_launch
from paceline.checkpoint.run_folder import KNOWN_BATCH, GenerationClaim, RunFolder
from paceline.config.grace_period import GRACE_SECONDS
from paceline.launch.backends.calls import TRIES, as_outage, with_retries
from paceline.launch.logs import folder_lines
from paceline.launch.nodes.join_info import REDIS_URL
from paceline.launch.service_commands import LAUNCHER
from paceline.launch.status import Status, recorded_status
from paceline.launch.supervision.subcommand import run_subcommand
from paceline.wire.message import Message
from paceline.wire.messages.members import Scale, Stop
from paceline.wire.messages.training import Progress

log = logging.getLogger(__name__)

_REDIS_SECONDS = 3
_SCALE_SECONDS = 30
_RESEND_SECONDS = 0.2


def start_launcher(folder: RunFolder, job: str, overrides: Sequence[str], listen: str | None) -> None:
    """Returns once a trainer has accepted the recipe, if it has any, so that mistakes still show here."""
    arguments = [*([f"--listen={listen}"] if listen else []), "--", job, *overrides]
    run_subcommand("launcher", "run", *arguments, detach_when=lambda pid: _has_begun(folder, pid))


def _has_begun(folder: RunFolder, launcher_pid: int) -> bool:
    launch = live_launch(folder)
    if not launch or launch.pid != launcher_pid:
        return False
    if (
        (pins := folder.read_pins())
        and "start" in pins.listings.get("train", ())
        and not folder.files.exists(KNOWN_BATCH)
    ):
        return True  # Trainers are admitted by the first records, which may be long in coming.
    awaited = "trainer" if launch.replicas.get("trainer") else "coordinator"
    return any(member.service == awaited and member.state == "ready" for member in launch.members)


def access_of(folder: RunFolder) -> Access | None:
    """How to reach the run's Redis, if the run may be running."""
    if launch := live_launch(folder):
        return launch.access()
    generation = folder.live_generation()
    return (
        Access.from_environment(generation.job_id)
        if generation and generation.redis and os.environ.get(REDIS_URL)
        else None
    )


class LocalRun:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def status(self, tries: float = TRIES) -> Status:
        return with_retries(as_outage(self._folder.location)(self._status), tries)

    def logs(self, follow: bool, service: str) -> Iterator[str]:
        return folder_lines(self._folder.files, service, lambda: follow and bool(live_launch(self._folder)))

    def stop(self) -> None:
        folder = self._folder
        if launch := live_launch(folder):
            seconds = launch.grace_seconds
            _send_until(lambda: not live_launch(folder), launch.access(), LAUNCHER, Stop(), seconds)
        elif (generation := folder.live_generation()) and not generation.redis:
            _signal_script(folder, generation)
        elif generation:
            access = Access.from_environment(generation.job_id)
            _send_until(lambda: bool(folder.read_summary()), access, None, Stop(), GRACE_SECONDS)

    def scale(self, replicas: dict[str, int]) -> None:
        def has_scaled() -> bool:
            return replicas.items() <= self._launch().replicas.items()

        _send_until(has_scaled, self._launch().access(), LAUNCHER, Scale(replicas=replicas), _SCALE_SECONDS)

    def _status(self) -> Status:
        status = recorded_status(newest_launch(self._folder), self._folder.read_summary())
        if status.summary or not status.has_ended:
            return status
        step = self._folder.checkpoints.last_sound_step()
        if not (generation := self._folder.live_generation()):
            return replace(status, step=step)
        status = Status(state="running", id=generation.job_id, step=step)
        return run_in_own_loop(_ask_redis(access, status)) if (access := access_of(self._folder)) else status

    def _launch(self) -> Launch:
        if launch := live_launch(self._folder):
            return launch
        raise InputError(
            f"no `paceline run` is running {self._folder.location}, so there are no processes to scale"
        )


def _signal_script(folder: RunFolder, generation: GenerationClaim) -> None:
    """One that runs under `python` or torchrun has no Redis."""
    if generation.host != socket.gethostname():
        raise InputError(f"send SIGTERM to its process {generation.pid} on {generation.host}")
    os.kill(generation.pid, signal.SIGTERM)
    while folder.live_generation():
        time.sleep(_RESEND_SECONDS)


async def _ask_redis(access: Access, status: Status) -> Status:
    """With no launcher to record them, only Redis knows the members and the newest step."""
    async with access.bus() as bus, at_most(_REDIS_SECONDS):
        if not await lease.holder(bus):
            return status
        await (membership := Membership()).catch_up(bus)
        status = replace(status, members=[member.model_dump() for member in members_of(membership)])
        for event in reversed(await bus.history(keys.EVENTS)):
            if isinstance(event.message, Progress):
                return replace(status, step=event.message.line["step"], loss=event.message.line["loss"])
        return replace(status, state="pending")
    log.warning("Redis at %s does not answer; check %s", bus.connection.address, REDIS_URL)
    return status


def _send_until(
    is_done: Callable[[], bool], access: Access, to: str | None, message: Message, seconds: float
) -> None:
    """Send to that inbox, or else to the leading coordinator, until the run folder shows the effect."""

    async def send() -> None:
        deadline, inboxes = time.monotonic() + seconds, set()
        async with access.bus() as bus:
            while not is_done():
                if time.monotonic() > deadline:
                    raise JobError(f"the job has not answered in {seconds} s; see `paceline logs`")
                async with at_most(1):  # Redis may be away, or gone with the job.
                    if inbox := to or await lease.holder(bus):
                        inboxes.add(inbox)
                        await bus.send(inbox, message)
                await asyncio.sleep(_RESEND_SECONDS)
            if isinstance(message, Stop):
                async with at_most(0.2):
                    await bus.delete(*inboxes)

    with suppress_warnings("paceline.bus"):
        run_in_own_loop(send())
