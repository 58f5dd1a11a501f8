"""The flags of every service's `serve` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from paceline.config.grace_period import GRACE_SECONDS, checkpoint_seconds
from paceline.service.logs import LOG_FORMAT, LogFormat


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    job_id: str | None = None
    """Keeps jobs on one Redis apart: give all services of a job the same id. [default: default]"""
    http: str | None = None
    """HOST:PORT at which to serve /healthz, /readyz and /metrics, and a coordinator's dashboard."""
    listen: str | None = None
    """HOST:PORT for direct connections to params or a trainer. In the others, another name for --http."""
    advertise: str | None = None
    """HOST or HOST:PORT at which others reach that listener."""
    member: str | None = None
    """This process's id, and the name of its inbox. Never use one twice. [default: a random one]"""
    log_format: Annotated[LogFormat, Parameter(env_var=LOG_FORMAT)] = "text"
    """With json, each line of the log is an object."""
    checkpoint_seconds: Annotated[float, Parameter(show=False)] = checkpoint_seconds(GRACE_SECONDS)
    """How long it may stay after SIGTERM, if a checkpoint needs it."""
    http_socket: Annotated[int | None, Parameter(show=False)] = None
    """In place of --http, a descriptor that the launcher listens on, so that the port outlives a restart."""
    error_file: Annotated[Path | None, Parameter(show=False)] = None
    """Where to leave an error that a restart cannot mend, for the launcher to read."""
