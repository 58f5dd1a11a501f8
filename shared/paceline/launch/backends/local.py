"""This machine. Its launcher holds the run folder, and is asked over the job's Redis to stop or scale."""

import asyncio
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from paceline.base.errors import InputError, JobError
from paceline.base.log_suppression import suppress_warnings
from paceline.base.tasks import at_most
from paceline.bus import leader_lease as lease
from paceline.bus.access import Access
from paceline.checkpoint.launch_record import Launch, live_launch, newest_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.grace_period import GRACE_SECONDS
from paceline.launch.backends.base import Backend
from paceline.launch.backends.scheduler_calls import TRIES, patiently, reaching
from paceline.launch.logs import folder_lines
from paceline.launch.redis_binary import check_server
from paceline.launch.service_commands import LAUNCHER, command_of
from paceline.launch.status import Status
from paceline.launch.subprocess_check import error_of
from paceline.wire.message import Message
from paceline.wire.messages.members import Scale, Stop

_SCALE_SECONDS = 30
_ASK_SECONDS = 0.2


class Local(Backend):
    def check(self) -> None:
        check_server()


def start_launcher(folder: RunFolder, job: Path, overrides: Sequence[str], listen: str | None) -> None:
    """Returns once a trainer has accepted the recipe, if it has any, so that mistakes still show here."""
    with tempfile.TemporaryFile("a+") as errors:
        launcher = subprocess.Popen(
            command_of("launcher", "run", *([f"--listen={listen}"] if listen else []), "--", job, *overrides),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        try:
            while launcher.poll() is None and not _has_begun(folder, launcher.pid):
                time.sleep(0.1)
        except BaseException:  # As on Ctrl-C. The caller would never learn that the job is running.
            launcher.terminate()
            launcher.wait()
            raise
        if launcher.returncode:
            errors.seek(0)
            raise error_of("the launcher", launcher.returncode, errors.read())
        threading.Thread(target=launcher.wait, daemon=True).start()


def _has_begun(folder: RunFolder, launcher_pid: int) -> bool:
    launch = live_launch(folder)
    if not launch or launch.pid != launcher_pid:
        return False
    awaited = "trainer" if launch.replicas.get("trainer") else "coordinator"
    return any(member.service == awaited and member.state == "ready" for member in launch.members)


class LocalRun:
    """A run that no scheduler has: that of a launcher, or of services that were started by hand."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def status(self, tries: float = TRIES) -> Status:
        return patiently(reaching(self._folder.location)(self._status), tries)

    def logs(self, follow: bool, service: str) -> Iterator[str]:
        return folder_lines(self._folder.files, service, lambda: follow and bool(live_launch(self._folder)))

    def stop(self) -> None:
        folder = self._folder
        if launch := live_launch(folder):
            _insist(launch.access(), LAUNCHER, Stop(), lambda: not live_launch(folder), launch.grace_seconds)
        elif generation := folder.live_generation():
            access = Access.from_environment(generation.job_id)
            _insist(access, None, Stop(), lambda: bool(folder.read_summary()), GRACE_SECONDS)

    def scale(self, replicas: dict[str, int]) -> None:
        def has_scaled() -> bool:
            return replicas.items() <= self._launch().replicas.items()

        _insist(self._launch().access(), LAUNCHER, Scale(replicas=replicas), has_scaled, _SCALE_SECONDS)

    def _status(self) -> Status:
        launch = newest_launch(self._folder)
        job_id = launch.job_id if launch else None
        if launch and launch.is_live():
            return Status(
                state=launch.state, id=job_id, url=launch.dashboard, step=launch.step, loss=launch.loss
            )
        if summary := self._folder.read_summary():
            return Status(
                state=summary.state,
                reason=summary.error or "",
                id=job_id,
                step=summary.steps,
                loss=summary.loss,
                exit_status=summary.exit_status,
                summary=summary.model_dump(),
            )
        step = self._folder.checkpoints.last_sound_step()
        if generation := self._folder.live_generation():
            return Status(state="running", id=generation.job_id, step=step)
        return Status(state="stopped", reason="its processes are gone", id=job_id, step=step, exit_status=1)

    def _launch(self) -> Launch:
        if launch := live_launch(self._folder):
            return launch
        raise InputError(
            f"no `paceline run` is running {self._folder.location}, so there are no processes to scale"
        )


def _insist(
    access: Access, to: str | None, message: Message, is_done: Callable[[], bool], seconds: float
) -> None:
    """Send to that inbox, or else to the leading coordinator, until the run folder shows the effect.

    It does so in a thread, since the caller may have an event loop.
    """
    deadline, inboxes, is_abandoned = time.monotonic() + seconds, set(), threading.Event()

    async def ask() -> None:
        async with access.bus() as bus:
            while not (is_abandoned.is_set() or is_done()):
                if time.monotonic() > deadline:
                    raise JobError(f"the job has not answered in {seconds} s; see `paceline logs`")
                with suppress(TimeoutError):  # Redis may be away, or gone with the job.
                    async with asyncio.timeout(1):
                        if inbox := to or await lease.holder(bus):
                            inboxes.add(inbox)
                            await bus.send(inbox, message)
                await asyncio.sleep(_ASK_SECONDS)
            if isinstance(message, Stop):
                async with at_most(0.2):
                    await bus.delete(*inboxes)

    with suppress_warnings("paceline.bus"), ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, ask()).result()
        finally:
            is_abandoned.set()
