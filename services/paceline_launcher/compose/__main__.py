"""The entry point of every container in deploy/compose.yaml."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.dashboard.token import link_to
from paceline.service.command import new_app, run_app
from paceline_launcher.compose import container_supervisor as keeper
from paceline_launcher.compose.state import State

Folder = Annotated[Path, Parameter(env_var="PACELINE_STATE")]

app = new_app("python -m paceline_launcher.compose", "Starts, keeps and ends a job under Compose.")


@app.command
def prepare(job: Path, /, *, runs: Path, shards: int, settings: str = "", state: Folder) -> None:
    """Check the job, and open a new launch of it."""
    from paceline_launcher.compose import job as launch

    try:
        overrides = shlex.split(settings)
    except ValueError as error:
        raise InputError(f"SET is a list of KEY=VALUE, quoted as for a shell: {error}") from None
    launch.prepare(State(state), job, runs, [*overrides, f"replicas.params={shards}"])


@app.command
def keep(*command: str, state: Folder) -> int:
    """Run a service until the job ends."""
    return keeper.keep_service(State(state), command)


@app.command
def keep_redis(*command: str, state: Folder) -> int:
    """Run Redis until the job and all its services have ended."""
    return keeper.keep_redis(State(state), command)


@app.command
def result(*, state: Folder) -> None:
    """Wait for the job's end, and exit with its status."""
    from paceline_launcher.compose.job import await_result

    await_result(State(state))


@app.command
def link(url: str, /) -> None:
    """Print the dashboard's address with the job's token."""
    echo(f"dashboard: {link_to(url, os.environ.get('PACELINE_SECRET'))}")


run_app(app)
