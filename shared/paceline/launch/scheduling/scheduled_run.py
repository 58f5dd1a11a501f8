"""Follows a job that a scheduler has, from any shell.

- The scheduler says whether a job is over, and the job's own summary says how it ended. So a job that was
  preempted is never taken for done, and one that Slurm has forgotten still has its result.
- A poll that fails changes nothing. Nor does one that misses the job, unless several in a row do.
- An ending is written down before anything is cleaned up. A clean-up that fails is left for the next call.
"""

import logging
import math
import re
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from paceline.base.errors import InputError, PacelineError
from paceline.checkpoint.json_file import Document
from paceline.checkpoint.run_folder import SUBMISSIONS, RunFolder, Summary
from paceline.checkpoint.submission_record import Submission, current_submission
from paceline.launch.backends.base import SchedulerReport
from paceline.launch.backends.calls import CALL_SECONDS, TRIES, as_outage, retry_until_found, with_retries
from paceline.launch.backends.selection import scheduler_for
from paceline.launch.logs import folder_lines, scheduler_lines
from paceline.launch.nodes.secret import forget_secret
from paceline.launch.status import Status, recorded_status
from paceline.wire.messages.members import Ending

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
LISTING_DELAY_SECONDS = 30.0
"""How long a job that was sent may take to show in the scheduler's list."""
_LINGER_SECONDS = 60.0
"""How long after its head's end a job may hold machines, as one does whose last node started too late."""
_PREEMPTED = 128 + signal.SIGTERM


class _SavedLogs(Document):
    nodes: dict[str, list[str]]


def ending_of(
    report: SchedulerReport | None, summary: Summary | None, is_stopping: bool
) -> tuple[Ending, str, int]:
    """The state, reason and exit status of a job that is over."""
    reason = report.reason if report else "the scheduler no longer knows the job"
    if summary and summary.state != "stopped":
        return summary.state, summary.error or (reason if report else ""), summary.exit_status
    if report and report.state == "succeeded" and not summary:
        return "succeeded", reason, 0
    if is_stopping:
        return "stopped", "it was asked to stop", 0
    if report and report.state == "failed" and not summary:
        return "failed", reason, 1
    return "stopped", reason, _PREEMPTED


class ScheduledRun:
    def __init__(self, folder: RunFolder, submission: Submission) -> None:
        self._folder, self.submission = folder, submission
        self._scheduler = scheduler_for(submission.on, submission.config)
        self._polled = -math.inf
        self._logs_file = f"{SUBMISSIONS}/{submission.name}-logs.json"

    def status(self, tries: float = TRIES) -> Status:
        return with_retries(as_outage(self._folder.location)(self._status), tries)

    def logs(self, follow: bool, service: str) -> Iterator[str]:
        """The run folder has them all, if the head has started and this machine sees the same folder."""
        while follow and self.status(math.inf).state == "pending":
            time.sleep(POLL_SECONDS)
        if self.submission.launch(self._folder):
            return folder_lines(self._folder.files, service, lambda: follow and self._goes_on())
        lines = scheduler_lines(self._fetch_logs, lambda: follow and self._goes_on())
        # A line names its service in the node's name, in the word after the time, or in a field of JSON.
        named = re.compile(rf'((\S+ ){{0,3}}\S*|.*?"member": "){re.escape(service)}')
        return filter(named.match, lines)

    def stop(self) -> None:
        if self.status().has_ended:
            return
        self._update(is_stopping=True)
        deadline = time.monotonic() + self.submission.config.grace_seconds + _LINGER_SECONDS
        while not self.submission.ending:
            if time.monotonic() > deadline:
                self.end("stopped", "it was asked to stop, and did not in time", 0)
            elif self.submission.id:  # Again and again, since it may be requeued or started meanwhile.
                with_retries(lambda: self._scheduler.interrupt(self.submission), TRIES)
            time.sleep(POLL_SECONDS / 2)
            self.status()

    def scale(self, replicas: dict[str, int]) -> None:
        if self.status().has_ended or not self.submission.id:
            raise InputError(f"{self._folder.location} is not running, so there are no processes to scale")
        with_retries(lambda: self._scheduler.scale(self.submission, replicas), TRIES)
        self._update(replicas=self.submission.replicas | replicas)

    def end(self, state: Ending, reason: str, exit_status: int) -> None:
        self._update(ending=state, reason=reason, exit_status=exit_status, is_submitting=False)

    def _status(self) -> Status:
        report = self._poll()
        submission, launch = self.submission, self.submission.launch(self._folder)
        if submission.ending and not submission.is_released:
            self._release()
        summary = self._folder.read_summary() if launch else None
        return replace(
            recorded_status(launch, summary),
            state=report.state,
            reason=report.reason,
            on=submission.on,
            id=submission.id,
            url=submission.url or (launch.dashboard if launch else None),
            step=summary.steps if summary else launch.step if launch else 0,
            loss=launch.loss if launch else None,
            exit_status=submission.exit_status,
            summary=summary.model_dump() if summary and submission.ending else None,
        )

    def _poll(self) -> SchedulerReport:
        self._polled = time.monotonic()
        self.submission = self.submission.reread(self._folder)
        if not (self.submission.ending or self.submission.id):
            if self.submission.is_submitting and self.submission.is_live():
                return SchedulerReport("pending", "it is being submitted")
            self._find_id()
            if not self.submission.id and self._may_yet_arrive():
                return SchedulerReport("pending", "its submission was cut short, and may yet arrive")
            if not (self.submission.id or self.submission.launch(self._folder)):
                self.end("failed", "its submission did not get through", 1)
        if not self.submission.ending and (report := self._ask()):
            return report
        return SchedulerReport(self.submission.ending or "failed", self.submission.reason)

    def _find_id(self) -> None:
        tries = 1 if self._may_yet_arrive() else TRIES
        if found := retry_until_found(lambda: self._scheduler.find(self.submission), tries):
            self._update(id=found, is_submitting=False)
        else:
            self.submission = self.submission.reread(self._folder)

    def _may_yet_arrive(self) -> bool:
        """A submitter that was killed, or is on another machine, may have a slow call under way."""
        in_flight = CALL_SECONDS if self.submission.is_submitting else 0
        return time.time() - self.submission.renewed < in_flight + LISTING_DELAY_SECONDS

    def _ask(self) -> SchedulerReport | None:
        """Returns None if the job is over."""
        report = self._scheduler.poll(self.submission)
        launch = self.submission.launch(self._folder)
        head_has_reported = launch and (launch.is_live() or launch.state in ("succeeded", "failed"))
        if not (report or head_has_reported or self.submission.is_stopping):
            report = retry_until_found(lambda: self._scheduler.poll(self.submission))
            launch = self.submission.launch(self._folder)
        if report and report.url and report.url != self.submission.url:
            self._update(url=report.url)
        if report is None and launch and launch.is_live():
            return SchedulerReport("running", "the scheduler no longer knows the job, but its head lives")
        is_done = launch and launch.state in ("succeeded", "failed")
        is_overdue = launch and is_done and time.time() - launch.renewed > _LINGER_SECONDS
        if report and report.state in ("pending", "running") and not is_overdue:
            return report
        summary = self._folder.read_summary() if launch else None
        self.end(*ending_of(report, summary, self.submission.reread(self._folder).is_stopping))
        return None

    def _release(self) -> None:
        with suppress(PacelineError, OSError):
            self._keep_logs()
        try:
            with_retries(lambda: self._scheduler.release(self.submission), tries=3)
        except PacelineError as error:
            log.warning(
                "%s is not cleaned up yet; `paceline status` tries again: %s", self.submission.name, error
            )
        else:
            forget_secret(self.submission.name)
            self._update(is_released=True)

    def _keep_logs(self) -> None:
        """They would go with the containers."""
        if self.submission.id and not (self.submission.launch(self._folder) or self._kept_logs()):
            nodes = self._scheduler.logs(self.submission, None)
            self._folder.files.write(self._logs_file, _SavedLogs(nodes=nodes).dump())

    def _kept_logs(self) -> _SavedLogs | None:
        return self._folder.read(_SavedLogs, self._logs_file)

    def _fetch_logs(self, last: int | None) -> dict[str, list[str]]:
        if kept := self._kept_logs():
            return kept.nodes
        if not self.submission.id:
            return {}
        return with_retries(lambda: self._scheduler.logs(self.submission, last), TRIES)

    def _goes_on(self) -> bool:
        return time.monotonic() - self._polled < POLL_SECONDS or not self.status(math.inf).has_ended

    def _update(self, **fields: object) -> None:
        self.submission = self.submission.update(self._folder, **fields)


def refuse_if_submitted(folder: RunFolder) -> None:
    submission = current_submission(folder)
    if submission and not (status := ScheduledRun(folder, submission).status()).has_ended:
        raise InputError(
            f"{folder.location} is already {status.state} on {status.on}, "
            f"as job {status.id or submission.name}. Use `paceline stop`, or choose another `out`."
        )
