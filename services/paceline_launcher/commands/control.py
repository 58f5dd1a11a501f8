"""`paceline run --on` and `--detach`, `stop` and `scale`, and the status of a job that a scheduler has."""

import json
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from paceline.base.errors import JobError, error_for
from paceline.base.terminal import echo
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.checkpoint.start_refusals import FINISHED
from paceline.dashboard.token import link_to
from paceline.launch.run import Run, submit
from paceline.launch.secret import known_secret
from paceline.launch.status import Status
from paceline.launch.submission import current_submission
from paceline_launcher.commands.status import print_launch, read_status
from paceline_launcher.restart_policy import spares_warning


def submit_job(path: Path, overrides: Sequence[str], on: str, listen: str | None, detach: bool) -> int:
    run = submit(path, *overrides, on=on, listen=listen)
    folder = RunFolder(run.location)
    submission, launch = current_submission(folder), live_launch(folder)
    if on != "local" and submission and not submission.ending:
        echo(f"submitted to {on} as job {submission.id}; see `paceline status {run.location}`", flush=True)
        if not detach:
            return _attend(run)
        with suppress(JobError):  # It is queued all the same.
            _show(run, run.status(), None)
    elif launch:
        echo(f"running as process {launch.pid}, job {launch.job_id}; see `paceline status {run.location}`")
        if listen:
            from paceline_launcher.commands.run import invite_to, welcome

            echo(welcome(invite_to(run.location, listen)))
    else:
        echo(FINISHED)
    return 0


def print_status(location: str, as_json: bool) -> None:
    run, folder = Run(location), RunFolder(location)
    submission = current_submission(folder)
    if not (submission or as_json):
        print_launch(folder)
        return
    status, has_record = run.status(), not submission or submission.launch(folder)
    own = read_status(folder) if has_record else {"dashboard": None, "members": []}
    if as_json:
        told = {key: value for key, value in asdict(status).items() if key != "summary"}
        echo(json.dumps(own | told if submission else told | own))
        return
    echo(f"{status.state} on {status.on}" + (f", as job {status.id}" if status.id else "") + _because(status))
    if status.url and (status.on == "dlc" or not status.has_ended):
        echo(f"track it at {_link(run, status)}")
    if has_record and own["state"] == status.state:
        print_launch(folder)


def stop_run(location: str) -> None:
    status = Run(location).stop()
    echo(f"{status.state} at step {status.step}" if status.step or status.on == "local" else status.state)


def scale_run(location: str, settings: Sequence[str]) -> None:
    pairs = (setting.removeprefix("replicas.").partition("=") for setting in settings)
    replicas = {service: int(count) if count.isdecimal() else 0 for service, _, count in pairs}
    Run(location).scale(**replicas)
    echo("scaled to", ", ".join(f"{service}={count}" for service, count in replicas.items()))
    job = RunFolder(location).read_job()
    if job and (warning := spares_warning(replicas.get("trainer", 0), job.train)):
        echo(warning)


def _attend(run: Run) -> int:
    """Ctrl-C stops the job, as it does on this machine. Any other end of this process leaves it running."""
    status = None
    try:
        for latest in run.watch():
            _show(run, latest, status)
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
        from paceline_launcher.commands.run import conclude

        conclude(Summary.model_validate(status.summary), RunFolder(run.location), None)
    return status.exit_status


def _show(run: Run, status: Status, before: Status | None) -> None:
    if status.state != "failed" and (
        not before or (before.state, before.reason) != (status.state, status.reason)
    ):
        echo(status.state + _because(status), flush=True)
    if status.url and not status.has_ended and status.url != (before and before.url):
        echo(f"track it at {_link(run, status)}", flush=True)
    if status.loss is not None and before and status.step != before.step:
        echo(f"step {status.step}  loss {status.loss:.4f}", flush=True)


def _link(run: Run, status: Status) -> str:
    """Where the tracking URL is the dashboard, it needs the job's token."""
    submission = current_submission(RunFolder(run.location))
    secret = known_secret(submission.name) if submission and status.on in ("docker", "slurm") else None
    return link_to(str(status.url), secret)


def _because(status: Status) -> str:
    return f" ({status.reason})" if status.reason and status.reason.lower() != status.state else ""
