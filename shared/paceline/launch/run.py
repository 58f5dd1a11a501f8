"""What `paceline run`, `status`, `logs`, `stop` and `scale` do, for Python programs."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from paceline.base.errors import InputError, error_for, suggest
from paceline.base.values import MOST_REPLICAS
from paceline.checkpoint.best_step import figures_in
from paceline.checkpoint.metrics_log import last_validation
from paceline.checkpoint.run_folder import RunFolder, open_run
from paceline.checkpoint.submission_record import current_submission
from paceline.config.launch import SERVICES
from paceline.config.load import dump_job, load_any_job
from paceline.launch.backends.calls import as_input_error, as_outage
from paceline.launch.backends.selection import check_backend_name
from paceline.launch.local_run import LocalRun, start_launcher
from paceline.launch.nodes.placement import describe_replicas
from paceline.launch.scheduling import scheduled_run as scheduled
from paceline.launch.scheduling.scheduled_run import ScheduledRun
from paceline.launch.scheduling.submit import describe_submission, submit_to_scheduler
from paceline.launch.script_settings import with_script_settings
from paceline.launch.status import Status

Location = str | os.PathLike[str]


class Run:
    """The job that a run folder remembers. Any process may open it, as `Run("runs/job")`."""

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        self._folder = open_run(self.location)

    def status(self) -> Status:
        """Where it stands now. Raises JobError if the scheduler or the run folder stays out of reach."""
        return self._completed(self._job().status())

    def watch(self) -> Iterator[Status]:
        """Its status again and again, up to its end. It outlasts any outage of scheduler or folder."""
        job = self._job()
        while not (status := job.status(math.inf)).has_ended:
            yield self._completed(status)
            time.sleep(scheduled.POLL_SECONDS if isinstance(job, ScheduledRun) else 0.2)
        yield self._completed(status)

    def wait(self) -> Status:
        """Its last status, once it has succeeded or been stopped. If it fails, its error is raised."""
        status = next(status for status in self.watch() if status.has_ended)
        if status.state == "failed":
            raise error_for(status.exit_status, status.reason or "the job failed")
        return status

    def logs(self, *, follow: bool = False, service: str | None = None) -> Iterator[str]:
        """Its processes' lines, or those of one service or member. With `follow`, up to the job's end."""
        with as_outage(self.location):
            yield from self._job().logs(follow, service or "")

    def stop(self) -> Status:
        """Have it write a checkpoint and give back its machines, and wait for that."""
        job = self._job()
        with as_outage(self.location):
            job.stop()
        return self._completed(job.status())

    def scale(self, **replicas: int) -> None:
        """Set how many processes the named services have, as in `scale(trainer=3)`."""
        if not replicas:
            raise InputError("say what to scale, such as trainer=3")
        for service, count in replicas.items():
            if service not in SERVICES:
                raise InputError(f"there is no service {service!r}. {suggest(service, SERVICES)}")
            if type(count) is not int or not 1 <= count <= MOST_REPLICAS:
                raise InputError(f"{service} needs a count from 1 to {MOST_REPLICAS}, such as {service}=2")
        with as_outage(self.location):
            job = self._folder.read_any_job()
            if job and (
                unused := [name for name in replicas if dict(job.replicas)[name] == 0 and name != "trainer"]
            ):
                raise InputError(f"a script has no {unused[0]} service; scale its trainer")
            if job and "params" in replicas:
                replicas["params"] *= job.replicas.copies
            self._job().scale(replicas)

    def _completed(self, status: Status) -> Status:
        """With what only the checkpoints and the metrics say."""
        with suppress(OSError):
            if status.has_ended and not (status.summary or status.step):
                status = replace(status, step=self._folder.checkpoints.last_sound_step())
            line = {} if status.validation or not status.step else last_validation(self._folder.files)
            return replace(status, validation=status.validation or figures_in(line, "validation") or None)
        return status

    def _job(self) -> LocalRun | ScheduledRun:
        with as_outage(self.location):
            submission = current_submission(self._folder)
        return ScheduledRun(self._folder, submission) if submission else LocalRun(self._folder)

    def __repr__(self) -> str:
        return f"Run({self.location!r})"


def submit(job: Location, /, *overrides: str, on: str = "local", listen: str | None = None) -> Run:
    """Check a job file, start or resume its job, and leave that running, as `paceline run --detach` does.

    Args:
        job: The job file, or a script.
        overrides: Settings that take the place of the file's, such as "train.steps=100".
        on: "local", "docker", "kubernetes", "slurm" or "dlc".
        listen: HOST or HOST:PORT of this machine, at which others may join a local job.
    """
    _check_choice(on, listen)
    job = os.fspath(job)
    overrides = tuple(with_script_settings(job, overrides))
    if on != "local":
        return Run(submit_to_scheduler(job, overrides, on).location)
    folder = RunFolder(load_any_job(job, overrides).out)
    with as_input_error(folder.location):
        start_launcher(folder, job, overrides, listen)
    return Run(folder.location)


def dry_run(job: Location, /, *overrides: str, on: str = "local") -> str:
    """Check a job file, and return exactly what `submit` would run or send, less its secrets."""
    _check_choice(on, None)
    job = os.fspath(job)
    overrides = tuple(with_script_settings(job, overrides))
    if on != "local":
        return describe_submission(job, overrides, on)
    from paceline.launch import preflight

    checked, _ = preflight.load_checked_job(job, overrides)
    preflight.check_redis()
    replicas = describe_replicas(checked.replica_counts())
    return f"{dump_job(checked)}\n# would start {replicas}, to train:\n# {preflight.check_model(checked)}"


def _check_choice(on: str, listen: str | None) -> None:
    check_backend_name(on)
    if listen and on != "local":
        raise InputError(f"--listen is for plain machines; on {on}, the job's nodes find each other")
