"""Hands a job to a scheduler, once. The run folder knows its name before the scheduler does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.base.errors import InputError, JobError, PacelineError, error_for
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.start_refusals import already_running, finished_already
from paceline.launch.backends.base import JobOrder, Unanswered
from paceline.launch.backends.scheduler_calls import patiently, reaching
from paceline.launch.job_request import JobRequest
from paceline.launch.scheduled_run import ScheduledRun
from paceline.launch.secret import secret_for
from paceline.launch.submission import Submission, current_submission

_TRIES = 8


def describe(path: Path, overrides: Sequence[str], on: str) -> str:
    draft = JobRequest(path, overrides, on)
    draft.settle()
    with blaming_out(draft.folder.location):
        text = draft.scheduler.describe(draft.order(draft.submission(), None))
        draft.check()
    return text


def hand_over(path: Path, overrides: Sequence[str], on: str) -> RunFolder:
    """Returns the folder that remembers the job. One that has finished already is not queued again."""
    draft = JobRequest(path, overrides, on)
    draft.settle()
    folder = draft.folder
    with blaming_out(folder.location):
        submission = draft.submission()  # Its number comes first, so that whoever is quicker takes it.
        _check(draft, submission)
        if draft.job and finished_already(draft.job, folder):
            return folder
        if not submission.renew().claim(folder):
            raise already_running(folder, None)
    with reaching(folder.location):
        _submit(draft, submission)
    return folder


def refuse_if_submitted(folder: RunFolder) -> None:
    if (submission := current_submission(folder)) is None:
        return
    if not (status := ScheduledRun(folder, submission).status()).has_ended:
        raise InputError(
            f"{folder.location} is already {status.state} on {status.on}, "
            f"as job {status.id or submission.name}. Use `paceline stop`, or choose another `out`."
        )


@contextmanager
def blaming_out(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"out: cannot use {out} as the run folder: {error}") from None


def _check(draft: JobRequest, submission: Submission) -> None:
    folder = draft.folder
    try:
        draft.scheduler.describe(draft.order(submission, None))
        draft.scheduler.check()
        refuse_if_submitted(folder)
        if holder := live_launch(folder) or folder.live_generation():
            raise already_running(folder, holder)
        draft.check()
    except PacelineError as error:
        draft.scheduler.keep_error(submission, str(error))
        raise


def _submit(draft: JobRequest, submission: Submission) -> None:
    folder, on = draft.folder, submission.on
    try:
        order = draft.order(submission, secret_for(submission.name))
        if submission.update(folder, id=_send(draft, order)).ending:
            submission.update(folder, is_released=False)  # Another shell cleaned up before the job was there.
            raise JobError(f"{on} took so long that the job was given up meanwhile. Run it again.")
    except Unanswered as error:
        raise JobError(
            f"{error}\nIt may have the job all the same: `paceline status {folder.location}` finds out."
        ) from None
    except PacelineError as error:
        run = ScheduledRun(folder, submission)
        run.end("failed", str(error), error.exit_status)
        run.status()  # It gives back the parts that were accepted.
        raise
    finally:
        submission.update(folder, is_submitting=False)


def _send(draft: JobRequest, order: JobOrder) -> str:
    def attempt() -> str:
        order.submission.update(draft.folder)  # Other machines see that this one is still at it.
        try:
            return draft.scheduler.submit(order)
        except Unanswered as error:
            raise Unanswered(order.without_secrets(str(error)), error.retry_after) from None
        except PacelineError as error:
            raise error_for(error.exit_status, order.without_secrets(str(error))) from None

    return patiently(reaching(draft.folder.location)(attempt), _TRIES)
