"""Submits a job to a scheduler, once. The run folder knows its name before the scheduler does."""

from collections.abc import Sequence

from paceline.base.errors import JobError, PacelineError, error_for
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.start_refusals import already_running, finished_already
from paceline.checkpoint.submission_record import Submission
from paceline.launch.backends.base import JobPayload, Unanswered
from paceline.launch.backends.calls import as_input_error, as_outage, with_retries
from paceline.launch.nodes.secret import secret_for
from paceline.launch.scheduling.job_request import JobRequest
from paceline.launch.scheduling.scheduled_run import ScheduledRun, refuse_if_submitted

_TRIES = 8


def describe_submission(path: str, overrides: Sequence[str], on: str) -> str:
    request = JobRequest(path, overrides, on)
    request.resolve_config()
    with as_input_error(request.folder.location):
        text = request.scheduler.describe(request.payload(request.submission(), None))
        request.check()
    return text


def submit_to_scheduler(path: str, overrides: Sequence[str], on: str) -> RunFolder:
    """Returns the folder that remembers the job. One that has finished already is not queued again."""
    request = JobRequest(path, overrides, on)
    request.resolve_config()
    folder = request.folder
    with as_input_error(folder.location):
        submission = request.submission()  # Numbered before the checks, so that of two shells one wins.
        _check(request, submission)
        if request.job and finished_already(request.job, folder):
            return folder
        if not submission.renew().claim(folder):
            raise already_running(folder, None)
    with as_outage(folder.location):
        _submit(request, submission)
    return folder


def _check(request: JobRequest, submission: Submission) -> None:
    folder = request.folder
    try:
        request.scheduler.describe(request.payload(submission, None))
        request.scheduler.check()
        refuse_if_submitted(folder)
        if holder := live_launch(folder) or folder.live_generation():
            raise already_running(folder, holder)
        request.check()
    except PacelineError as error:
        request.scheduler.log_refusal(submission, str(error))
        raise


def _submit(request: JobRequest, submission: Submission) -> None:
    folder, on = request.folder, submission.on
    try:
        payload = request.payload(submission, secret_for(submission.name))
        if submission.update(folder, id=_send(request, payload)).ending:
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


def _send(request: JobRequest, payload: JobPayload) -> str:
    def attempt() -> str:
        payload.submission.update(request.folder)  # Other machines see that this one is still submitting.
        try:
            return request.scheduler.submit(payload)
        except Unanswered as error:
            raise Unanswered(payload.without_secrets(str(error)), error.retry_after) from None
        except PacelineError as error:
            raise error_for(error.exit_status, payload.without_secrets(str(error))) from None

    return with_retries(as_outage(request.folder.location)(attempt), _TRIES)
