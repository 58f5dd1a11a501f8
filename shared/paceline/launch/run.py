"""What `paceline run`, `status`, `logs`, `stop` and `scale` do, for Python programs."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from paceline.base.errors import InputError, error_for, suggest
from paceline.base.values import MOST_REPLICAS
from paceline.checkpoint.run_folder import RunFolder, open_run
from paceline.config.launch import SERVICES
from paceline.config.load import load_job
from paceline.launch import scheduled_run as scheduled
from paceline.launch import submit as submitting
from paceline.launch.backends.local import LocalRun, start_launcher
from paceline.launch.backends.scheduler_calls import reaching
from paceline.launch.backends.selection import backend_for
from paceline.launch.scheduled_run import ScheduledRun
from paceline.launch.service_commands import command_of
from paceline.launch.status import Status
from paceline.launch.submission import current_submission
from paceline.launch.subprocess_check import rehearse

Location = str | os.PathLike[str]


class Run:
    """The job that a run folder remembers. Any process may open it, as `Run("runs/job")`."""

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        self._folder = open_run(self.location)

    def status(self) -> Status:
        """Where it stands now. Raises JobError if the scheduler or the run folder stays out of reach."""
        return self._job().status()

    def watch(self) -> Iterator[Status]:
        """Its status again and again, up to its end. It outlasts any outage of scheduler or folder."""
        job = self._job()
        while not (status := job.status(math.inf)).has_ended:
            yield status
            time.sleep(scheduled.POLL_SECONDS if isinstance(job, ScheduledRun) else 0.2)
        yield status

    def wait(self) -> Status:
        """Its last status, once it has succeeded or been stopped. If it fails, its error is raised."""
        status = next(status for status in self.watch() if status.has_ended)
        if status.state == "failed":
            raise error_for(status.exit_status, status.reason or "the job failed")
        return status

    def logs(self, *, follow: bool = False, service: str | None = None) -> Iterator[str]:
        """Its processes' lines, or those of one service or member. With `follow`, up to the job's end."""
        with reaching(self.location):
            yield from self._job().logs(follow, service or "")

    def stop(self) -> Status:
        """Have it write a checkpoint and give back its machines, and wait for that."""
        job = self._job()
        with reaching(self.location):
            job.stop()
        return job.status()

    def scale(self, **replicas: int) -> None:
        """Set how many processes the named services have, as in `scale(trainer=3)`."""
        if not replicas:
            raise InputError("say what to scale, such as trainer=3")
        for service, count in replicas.items():
            if service not in SERVICES:
                raise InputError(f"there is no service {service!r}. {suggest(service, SERVICES)}")
            if type(count) is not int or not 1 <= count <= MOST_REPLICAS:
                raise InputError(f"{service} needs a count from 1 to {MOST_REPLICAS}, such as {service}=2")
        with reaching(self.location):
            self._job().scale(replicas)

    def _job(self) -> LocalRun | ScheduledRun:
        with reaching(self.location):
            submission = current_submission(self._folder)
        return ScheduledRun(self._folder, submission) if submission else LocalRun(self._folder)

    def __repr__(self) -> str:
        return f"Run({self.location!r})"


def submit(job: Location, /, *overrides: str, on: str = "local", listen: str | None = None) -> Run:
    """Check a job file, start or resume its job, and leave that running, as `paceline run --detach` does.

    Args:
        job: The job file.
        overrides: Settings that take the place of the file's, such as "train.steps=100".
        on: "local", "docker", "kubernetes", "slurm" or "dlc".
        listen: HOST or HOST:PORT of this machine, at which others may join a local job.
    """
    _check_choice(on, listen)
    if on != "local":
        return Run(submitting.hand_over(Path(job), overrides, on).location)
    folder = RunFolder(load_job(Path(job), overrides).out)
    with submitting.blaming_out(folder.location):
        start_launcher(folder, Path(job), overrides, listen)
    return Run(folder.location)


def dry_run(job: Location, /, *overrides: str, on: str = "local") -> str:
    """Check a job file, and return exactly what `submit` would hand over, less its secrets."""
    _check_choice(on, None)
    if on == "local":
        return rehearse(command_of("launcher", "run", "--dry-run", "--", os.fspath(job), *overrides))
    return submitting.describe(Path(job), overrides, on)


def _check_choice(on: str, listen: str | None) -> None:
    backend_for(on)
    if listen and on != "local":
        raise InputError(f"--listen is for plain machines; on {on}, the job's nodes find each other")
