"""The `paceline-coordinator` command."""

import os
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.config.load import load_any_job
from paceline.dashboard.token import token_of
from paceline.service.command import new_app, run_app
from paceline.service.options import ServeOptions
from paceline.service.service import serve

app = new_app(
    "paceline-coordinator", "Puts a job's batches in order, closes its steps and commits checkpoints."
)


@app.command(name="serve")
def serve_command(job: Path, /, *, options: ServeOptions | None = None) -> None:
    """Lead a job to its end, or stand by while another coordinator does."""
    from paceline_coordinator.service import Coordinator

    serve(
        "coordinator",
        options or ServeOptions(),
        job,
        lambda service: Coordinator(service, load_any_job(job)).run(),
    )


@app.command
def checkpoints(run: str, /) -> None:
    """List a run's checkpoints, newest first, and check every byte of each."""
    from paceline_coordinator.checkpoint_verification import verify_checkpoints

    verify_checkpoints(run)


@app.command
def token() -> None:
    """Print the token that opens the dashboard of a job with this PACELINE_SECRET."""
    if not (secret := os.environ.get("PACELINE_SECRET")):
        raise InputError("PACELINE_SECRET is not set. Set it to the job's secret.")
    echo(token_of(secret))


def main() -> None:
    run_app(app)
