"""The `paceline` command. Each subcommand imports what it needs, so that all of them start quickly."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from paceline.base.terminal import echo
from paceline.service.command import new_app, run_app
from paceline_launcher.commands import model as model_commands
from paceline_launcher.commands import watch as watch_commands
from paceline_launcher.commands.doctor import doctor

app = new_app("paceline", "Trains PyTorch models on processes that come and go, to the same weights.")
bus = app.command(new_app("bus", "Feeds or watches one service by hand, as JSON lines."))


@app.command(sort_key=0)
def demo(*overrides: str, out: str = "runs/demo") -> int:
    """Train a small language model on Python's own documentation, and print a sample.

    Parameters
    ----------
    overrides
        KEY=VALUE settings, such as train.steps=100.
    out
        The run folder.
    """
    from paceline_launcher.commands.demo import run_demo

    return run_demo(out, overrides)


@app.command(sort_key=2)
def run(
    job: Path,
    /,
    *overrides: str,
    on: str = "local",
    detach: bool = False,
    dry_run: bool = False,
    listen: str | None = None,
) -> int:
    """Run a job. Ctrl-C writes a checkpoint and exits; run it again, and it resumes.

    Parameters
    ----------
    job
        The job file.
    overrides
        KEY=VALUE settings, such as train.steps=100.
    on
        Where to run it: local, docker, kubernetes, slurm or dlc.
    detach
        Return once the job has started or been queued, and leave it running.
    dry_run
        Check the job, its data and its model, and print what would run or be submitted.
    listen
        HOST or HOST:PORT of this machine, at which others may join the job.
    """
    if on == "local" and (dry_run or not detach):
        from paceline_launcher.commands import run as launch

        return launch.rehearse(job, overrides) if dry_run else launch.run(job, overrides, listen)
    if dry_run:
        from paceline.launch import run as runs

        echo(runs.dry_run(job, *overrides, on=on), end="")
        return 0
    from paceline_launcher.commands.control import submit_job

    return submit_job(job, overrides, on, listen, detach)


@app.command(sort_key=2.5)
def join(
    url: str,
    /,
    *,
    trainers: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    patience: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 3600,
) -> int:
    """Add this machine's GPUs, or its cores, to a job that `paceline run --listen` runs on another.

    Parameters
    ----------
    url
        As that command printed it. The job's secret comes from PACELINE_SECRET.
    trainers
        How many to start. By default, one for each GPU.
    patience
        How many seconds to wait for the other machine to come, or to come back.
    """
    from paceline_launcher.commands.join import join_job

    return join_job(url, trainers, patience)


@app.command(sort_key=99)
def node(
    url: str,
    /,
    *,
    service: str | None = None,
    rank_from: str | None = None,
    nodes: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    http: str | None = None,
) -> int:
    """Run one node's part of a job. It is what `paceline run --on` has a scheduler start.

    Parameters
    ----------
    url
        Where the job's head is, which is the node with the coordinator.
    service
        Run this service alone.
    rank_from
        Or else a share of all services. This names the variable that holds the node's number.
    nodes
        How many nodes share them.
    http
        HOST:PORT for the probes of --service, and on the head for the dashboard.
    """
    from paceline_launcher.commands.join import run_node

    return run_node(url, service, rank_from, nodes, http)


@app.command(sort_key=3)
def status(run: str, /, *, json: bool = False) -> None:
    """Show a run's state, step and members."""
    from paceline_launcher.commands.control import print_status

    print_status(run, as_json=json)


@app.command(sort_key=4)
def logs(
    run: str, /, *, follow: Annotated[bool, Parameter(alias="-f")] = False, service: str | None = None
) -> None:
    """Print the logs of a run's processes, merged by time.

    Parameters
    ----------
    follow
        Go on printing until the run ends.
    service
        Only the logs whose names start with this, such as trainer or trainer-1.
    """
    from paceline.launch.run import Run

    for line in Run(run).logs(follow=follow, service=service or ""):
        echo(line, flush=follow)


@app.command(sort_key=5)
def stop(run: str, /) -> None:
    """Write a checkpoint and end a running job."""
    from paceline_launcher.commands.control import stop_run

    stop_run(run)


@app.command(sort_key=6)
def scale(run: str, /, *replicas: str) -> None:
    """Add or remove processes while a job runs.

    Parameters
    ----------
    replicas
        SERVICE=COUNT, such as trainer=3.
    """
    from paceline_launcher.commands.control import scale_run

    scale_run(run, replicas)


_OTHERS: tuple[Any, ...] = (*model_commands.COMMANDS, *watch_commands.COMMANDS, doctor)
for place, command in enumerate(_OTHERS, start=7):
    app.command(command, sort_key=place)


@bus.command
def send(
    stream: str, /, *, job_id: str | None = None, run: str | None = None, reply_to: str | None = None
) -> None:
    """Send each JSON line of standard input to a stream, such as a member's inbox.

    Parameters
    ----------
    run
        A running job's folder, in place of PACELINE_REDIS_URL and --job-id.
    reply_to
        The stream to which answers should go.
    """
    from paceline_launcher.commands.bus import send_lines

    send_lines(stream, job_id, run, reply_to)


@bus.command
def tail(
    stream: str, /, *, job_id: str | None = None, run: str | None = None, count: int | None = None
) -> None:
    """Print a stream's messages as JSON lines, from its oldest on, and leave them in place.

    Parameters
    ----------
    run
        A running job's folder, in place of PACELINE_REDIS_URL and --job-id.
    count
        Exit after this many.
    """
    from paceline_launcher.commands.bus import print_stream

    print_stream(stream, job_id, run, count)


def main() -> None:
    run_app(app)
