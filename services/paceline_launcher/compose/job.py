"""The first and the last container of a launch: `prepare` and `result`."""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paceline.base.errors import InputError, error_for
from paceline.base.terminal import echo
from paceline.base.url_secrets import known_secrets
from paceline.checkpoint.run_folder import JOB, RunFolder
from paceline.checkpoint.start_refusals import FINISHED, finished_already
from paceline.config.job import AnyJob, Job
from paceline.config.load import dump_job, load_any_job, load_out
from paceline.config.section import spell
from paceline.launch.backends.calls import as_input_error
from paceline.launch.preflight import check_job
from paceline.launch.service_commands import override
from paceline.storage.urls import is_url
from paceline_launcher.commands.demo import write_demo
from paceline_launcher.compose.state import POLL_SECONDS, ComposeState
from paceline_launcher.nodes.launch_recorder import wait_for_lease


def prepare(path: Path, /, *, runs: Path, shards: int, settings: str = "", state: ComposeState) -> None:
    try:
        overrides = shlex.split(settings)
    except ValueError as error:
        raise InputError(f"SET is a list of KEY=VALUE, quoted as for a shell: {error}") from None
    if not state.is_idle():  # Compose runs this again at every `up`, also at one that only scales.
        echo("the job is running")
        return
    state.clear()
    job = _load(path, runs, overrides)
    if shards % job.replicas.copies:
        raise InputError(
            f"SHARDS counts containers, so make it a multiple of replicas.copies={job.replicas.copies}"
        )
    if isinstance(job, Job):
        job = job.model_copy(update={"replicas": job.replicas.with_processes({"params": shards})})
    if job.launch.env:
        raise InputError(
            "under Compose, the variables of launch.env belong in deploy/job.env; move them there"
        )
    with as_input_error(job.out):
        wait_for_lease(folder := RunFolder(job.out))
        job = check_job(job, folder)
        if summary := finished_already(job, folder):
            echo(FINISHED)
            state.end(summary)
        else:
            folder.reopen()
            if not folder.checkpoints.committed():
                folder.unpin()
    text = dump_job(job)
    for name, url in known_secrets().items():  # The other containers get nothing from this one's environment.
        text = text.replace(spell(name), spell(url))
    state.files.write(JOB, text.encode())
    echo(f"the run folder is {job.out}")


def result(*, state: ComposeState) -> None:
    while not ((summary := state.ending()) and state.is_idle()):
        time.sleep(POLL_SECONDS)
    folder = state.run_folder()
    if summary.error:
        with suppress(OSError):  # On a full disk, the job's own error is the one to show.
            folder.write_summary(summary)
        raise error_for(summary.exit_status, summary.error)
    echo(f"{summary.state} at step {summary.steps}, in {folder.location}")
    if summary.weights_sha256:
        echo(f"weights sha256: {summary.weights_sha256}")


def _load(path: Path, runs: Path, overrides: Sequence[str]) -> AnyJob:
    """A folder in place of a job file means the demo."""
    if path.is_dir():
        out, path = str(runs / "demo"), write_demo(runs / "demo" / "demo")
        overrides = ["transport=bus", *overrides]
    elif not is_url(out := load_out(path)):
        out = str(runs / Path(out).name)
    return load_any_job(path, [override("out", out), *overrides])
