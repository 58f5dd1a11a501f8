"""`paceline run`: checks a job, runs it here, or submits it and follows it."""

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from paceline.base.errors import JobError, error_for
from paceline.base.terminal import echo
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.checkpoint.start_refusals import FINISHED
from paceline.checkpoint.submission_record import current_submission
from paceline.launch import run as runs
from paceline.launch.run import Run
from paceline.launch.script_settings import with_script_settings
from paceline.launch.service_commands import ERROR_FILE_FLAG
from paceline.launch.status import Status
from paceline.launch.supervision.error_file import writing_error_file
from paceline_launcher.commands.run_local import join_info_for, join_instructions, report_ending, run_job
from paceline_launcher.commands.status import describe_reason, tracking_link


def run(
    job: str,
    /,
    *overrides: str,
    on: str = "local",
    detach: bool = False,
    dry_run: bool = False,
    listen: str | None = None,
    error_file: Annotated[Path | None, Parameter(name=ERROR_FILE_FLAG, show=False)] = None,
) -> int:
    """
    Args:
        job: The job file, or a script that uses paceline.Training. A script's own arguments follow `--`.
        overrides: KEY=VALUE settings, such as train.steps=100.
        on: Where to run it: local, docker, kubernetes, slurm or dlc.
        detach: Return once the job has started or been queued, and leave it running.
        dry_run: Check the job, its data and its model, and print what would run or be submitted.
        listen: HOST or HOST:PORT of this machine, at which others may join the job.
    """
    if dry_run:
        echo(runs.dry_run(job, *overrides, on=on), end="")
        return 0
    if detach or on != "local":
        return _submit(job, overrides, on, listen, detach)
    with writing_error_file(error_file):
        return run_job(job, with_script_settings(job, overrides), listen)


def _submit(path: str, overrides: Sequence[str], on: str, listen: str | None, detach: bool) -> int:
    run = runs.submit(path, *overrides, on=on, listen=listen)
    folder = RunFolder(run.location)
    submission, launch = current_submission(folder), live_launch(folder)
    if on != "local" and submission and not submission.ending:
        echo(f"submitted to {on} as job {submission.id}; see `paceline status {run.location}`", flush=True)
        if not detach:
            return _follow(run, folder)
        with suppress(JobError):  # It is queued all the same.
            _print_changes(folder, run.status(), None)
    elif launch:
        echo(f"running as process {launch.pid}, job {launch.job_id}; see `paceline status {run.location}`")
        if listen:
            echo(join_instructions(join_info_for(run.location, listen)))
    else:
        echo(FINISHED)
    return 0


def _follow(run: Run, folder: RunFolder) -> int:
    """Ctrl-C stops the job, as it does on this machine. Any other end of this process leaves it running."""
    status = None
    try:
        for latest in run.watch():
            _print_changes(folder, latest, status)
            status = latest
    except KeyboardInterrupt:
        echo("stopping, after a checkpoint", flush=True)
        if (status := run.stop()).state == "stopped":
            echo("stopped; run the same command to resume")
            return 128 + signal.SIGINT
    assert status
    if status.state == "failed":
        echo(f"see `paceline logs {run.location}`", file=sys.stderr)
        raise error_for(status.exit_status, status.reason or "the job failed")
    if status.summary:
        report_ending(Summary.model_validate(status.summary), folder, None)
    return status.exit_status


def _print_changes(folder: RunFolder, status: Status, before: Status | None) -> None:
    is_new_state = not before or (before.state, before.reason) != (status.state, status.reason)
    if is_new_state and status.state != "failed":
        echo(status.state + describe_reason(status), flush=True)
    if status.url and not status.has_ended and status.url != (before and before.url):
        echo(f"track it at {tracking_link(folder, status)}", flush=True)
    if status.loss is not None and before and status.step != before.step:
        echo(f"step {status.step}  loss {status.loss:.4f}", flush=True)
