"""`paceline logs`, `stop` and `scale`."""

from typing import Annotated

from cyclopts import Parameter

from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import RunFolder
from paceline.launch.nodes.placement import spares_warning
from paceline.launch.run import Run


def logs(
    run: str, /, *, follow: Annotated[bool, Parameter(alias="-f")] = False, service: str | None = None
) -> None:
    """
    Args:
        follow: Go on printing until the run ends.
        service: Only the logs whose names start with this, such as trainer or trainer-1.
    """
    for line in Run(run).logs(follow=follow, service=service):
        echo(line, flush=follow)


def stop(run: str, /) -> None:
    status = Run(run).stop()
    echo(f"{status.state} at step {status.step}" if status.step or status.on == "local" else status.state)


def scale(run: str, /, *replicas: str) -> None:
    """
    Args:
        replicas: SERVICE=COUNT, such as trainer=3.
    """
    pairs = (setting.removeprefix("replicas.").partition("=") for setting in replicas)
    counts = {service: int(count) if count.isdecimal() else 0 for service, _, count in pairs}
    Run(run).scale(**counts)
    echo("scaled to", ", ".join(f"{service}={count}" for service, count in counts.items()))
    job = RunFolder(run).read_any_job()
    if job and (warning := spares_warning(counts.get("trainer", 0), job.train)):
        echo(warning)
