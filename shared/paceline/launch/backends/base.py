"""What every scheduler offers, and the rules that keep a scheduler from holding two jobs, or a dead one.

- A job has a name of its own before any scheduler hears of it, and everything is found by that name.
- Every call may be repeated. So a call that gets no answer is simply made again.
- The head is submitted last. Where `find` sees it, the job is whole.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from paceline.base.errors import InputError, JobError
from paceline.base.retries import RetryLater
from paceline.checkpoint.launch_record import State
from paceline.checkpoint.submission_record import Submission
from paceline.config.job import AnyJob
from paceline.config.launch import LaunchConfig, Mount

HIDDEN = "<hidden>"
"""Stands for a secret wherever one would be shown."""


class Unanswered(RetryLater, JobError):
    """The scheduler was busy or out of reach. It may have carried out the call all the same."""


@dataclass(frozen=True)
class SchedulerReport:
    state: State
    reason: str = ""
    url: str | None = None


@dataclass(frozen=True)
class JobPayload:
    """All that goes into one submission."""

    submission: Submission
    bundle: str | None
    """None for a user's own command."""
    secrets: Mapping[str, str] = field(repr=False)

    def without_secrets(self, text: str) -> str:
        """A scheduler's error may quote the request."""
        for secret in filter(None, self.secrets.values()):
            for spelling in (secret, base64.b64encode(secret.encode()).decode()):
                text = text.replace(spelling, HIDDEN)
        return text


class Scheduler(ABC):
    """A back end whose jobs outlive the process that submitted them."""

    NAME: ClassVar[str]
    INHERITS_SHELL: ClassVar[bool] = False
    """Whether the job has this shell's variables and the user's own files."""

    def __init__(self, config: LaunchConfig) -> None:
        self.config = config

    def resolved_config(self) -> LaunchConfig:
        """The settings, with nothing left to defaults that another shell might not share."""
        return self.config

    def count_trainers(self, job: AnyJob) -> int | None:
        """For a job that does not say. With None, each node decides by what it has."""
        return job.train.batches_per_step

    def mounts(self, service: str) -> list[Mount]:
        return self.config.mounts_of(service)

    def explain_unmounted(self, service: str) -> str | None:
        """How to show the service a path outside its mounts. None if it sees this machine's anyway."""
        return None

    def explain_no_gpu(self) -> str | None:
        """How to give the trainers GPUs. None if they may have some."""
        return None if self.config.trainer.gpus else "set launch.trainer.gpus = 1"

    def log_refusal(self, submission: Submission, text: str) -> None:  # noqa: B027
        """Record why a job was not submitted, if this back end keeps a log of that."""

    @abstractmethod
    def check(self) -> None:
        """Raise an InputError that says how to mend it, unless jobs can be started here. Starts nothing."""

    @abstractmethod
    def describe(self, payload: JobPayload) -> str:
        """Exactly what `submit` would hand over. It asks the scheduler nothing."""

    @abstractmethod
    def submit(self, payload: JobPayload) -> str:
        """Returns the scheduler's id for the job."""

    @abstractmethod
    def find(self, submission: Submission) -> str | None:
        """The id of the job of that name."""

    @abstractmethod
    def poll(self, submission: Submission) -> SchedulerReport | None:
        """None if the scheduler knows no such job."""

    @abstractmethod
    def logs(self, submission: Submission, last: int | None) -> dict[str, list[str]]:
        """The lines that each node has printed: the `last` ones, or all that can be had."""

    @abstractmethod
    def interrupt(self, submission: Submission) -> None:
        """Have SIGTERM sent to the job, with time for a checkpoint, and keep it from starting again."""

    @abstractmethod
    def release(self, submission: Submission) -> None:
        """Give back whatever is left of the job."""

    def scale(self, submission: Submission, replicas: Mapping[str, int]) -> None:
        raise InputError(
            f"a job on {self.NAME} keeps the machines that it has. "
            "Use `paceline stop`, and run it again with other [replicas]: it resumes."
        )


def refuse_to_scale_head(replicas: Mapping[str, int]) -> None:
    """The head reads these two numbers from the job, and nothing but the scheduler is sure to reach it."""
    for service in replicas.keys() & {"params", "coordinator"}:
        raise InputError(
            f"only trainers, loaders and tokenizers scale here. For {service}, use `paceline stop`, "
            f"and run the job again with replicas.{service}={replicas[service]}: it resumes."
        )
