"""`paceline status`: a run's `Status`, and what its coordinator says is holding it up."""

import os
import time
from contextlib import suppress
from dataclasses import asdict, replace
from json import dumps

from rich.console import Console
from rich.table import Table

from paceline.base.errors import InputError
from paceline.base.terminal import echo, printable
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.run_records import RunRecords
from paceline.checkpoint.submission_record import current_submission
from paceline.dashboard.overview import Overview, read_overview
from paceline.dashboard.token import link_to
from paceline.launch.nodes.join_info import SECRET
from paceline.launch.nodes.secret import known_secret
from paceline.launch.run import Run
from paceline.launch.status import Status
from paceline.model.metrics import spell_figure

_STALE_SECONDS = 30
_COLUMNS = ("service", "id", "host", "pid", "state")


def status(run: str, /, *, json: bool = False) -> None:
    current, folder = Run(run).status(), RunFolder(run)
    records = RunRecords.read(folder)
    overview = read_overview(folder) if records.has_started else Overview()
    waiting_for, bottleneck = _obstacles(current, overview)
    if not (current.has_ended or current.dashboard):
        current = replace(current, dashboard=overview.dashboard)
    if json:
        fields = {key: value for key, value in asdict(current).items() if key != "summary"}
        echo(dumps(fields | {"waiting_for": waiting_for, "bottleneck": bottleneck}))
        return
    if records.submission:
        job = f", as job {current.id}" if current.id else ""
        echo(f"{current.state} on {current.on}{job}{describe_reason(current)}")
        if current.url and (current.on == "dlc" or not current.has_ended):
            echo(f"track it at {tracking_link(folder, current)}")
    if records.has_started:
        loss = "" if current.loss is None else f", loss {current.loss:.4f}"
        if current.has_ended and records.is_interrupted():
            saved = folder.checkpoints.last_sound_step()
            reached = max(overview.step, saved)
            echo(f"stopped: it was interrupted at step {reached}, and resumes from step {saved}")
        else:
            echo(f"{current.state} at step {current.step}{loss}")
        if current.validation:
            echo(
                "validation:",
                ", ".join(f"{name} {spell_figure(each)}" for name, each in current.validation.items()),
            )
        waiting = waiting_for and f"The job is waiting for {waiting_for}."
        for sentence in filter(None, (current.error, waiting, bottleneck)):
            echo(sentence)
    if not current.has_ended:
        _print_processes(current, folder)


def describe_reason(status: Status) -> str:
    return f" ({status.reason})" if status.reason and status.reason.lower() != status.state else ""


def tracking_link(folder: RunFolder, status: Status) -> str:
    """Where the tracking URL is the dashboard, it needs the job's token."""
    submission = current_submission(folder)
    secret = known_secret(submission.name) if submission and status.on in ("docker", "slurm") else None
    return link_to(str(status.url), secret)


def _obstacles(status: Status, overview: Overview) -> tuple[str | None, str | None]:
    """What the job is waiting for, and its bottleneck."""
    if status.state == overview.state == "running" and time.time() - overview.time > _STALE_SECONDS:
        return "its coordinator, which is silent", None
    bottleneck = overview.bottleneck if overview.state == status.state else None
    return None if status.has_ended else overview.waiting_for, bottleneck.sentence if bottleneck else None


def _print_processes(status: Status, folder: RunFolder) -> None:
    if status.dashboard:
        echo(f"dashboard: {link_to(status.dashboard, _secret_of(folder))}")
    if status.members:
        table = Table(*_COLUMNS, box=None, pad_edge=False)
        for member in status.members:
            table.add_row(*(printable(str(member[column])) for column in _COLUMNS))
        Console(markup=False, highlight=False).print(table)


def _secret_of(folder: RunFolder) -> str | None:
    with suppress(InputError):
        if launch := live_launch(folder):
            return launch.access().secret
    return os.environ.get(SECRET)
