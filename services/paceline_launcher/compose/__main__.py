"""The entry point of every container in deploy/compose.yaml."""

import os

from paceline.base.terminal import echo
from paceline.dashboard.token import link_to
from paceline.service.command import new_app, run_app
from paceline_launcher.compose.container import supervise, supervise_redis

app = new_app("python -m paceline_launcher.compose", "Starts, supervises and ends a job under Compose.")
app.command("paceline_launcher.compose.job:prepare", help="Check the job, and begin a new launch of it.")
app.command(supervise, help="Run a service until the job ends.")
app.command(supervise_redis, help="Run Redis until the job and all its services have ended.")
app.command("paceline_launcher.compose.job:result", help="Wait for the job's end, and exit with its status.")


@app.command
def link(url: str, /) -> None:
    """Print the dashboard's address with the job's token."""
    echo(f"dashboard: {link_to(url, os.environ.get('PACELINE_SECRET'))}")


run_app(app)
