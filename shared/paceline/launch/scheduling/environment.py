"""What a job takes from the shell that submits it, and what it would miss.

The checks before the queue run with all that this shell has. So they may use keys that the job lacks.
"""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from paceline.config.job import AnyJob
from paceline.config.launch import LaunchConfig
from paceline.launch.backends.base import Scheduler
from paceline.launch.nodes.join_info import REDIS_URL
from paceline.launch.scheduling.path_checks import PathUse, locations_of
from paceline.service.logs import LOG_FORMAT, log_format_in

log = logging.getLogger(__name__)

TLS = "PACELINE_TLS"


class _Login(NamedTuple):
    variables: tuple[str, ...]
    file: str | None = None
    """Under the home folder."""


_AWS = _Login(
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_ENDPOINT_URL"),
    ".aws/credentials",
)
_GOOGLE = _Login(("GOOGLE_APPLICATION_CREDENTIALS",), ".config/gcloud/application_default_credentials.json")
_AZURE = _Login(("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"))
_LOGINS = {
    **dict.fromkeys(("s3", "s3a"), _AWS),
    **dict.fromkeys(("gs", "gcs"), _GOOGLE),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
    "hf": _Login(("HF_TOKEN",), ".cache/huggingface/token"),
}


def settings_to_pass_on(config: LaunchConfig) -> dict[str, str]:
    """Those of Paceline's own variables that are no secrets, and that the job file does not set."""
    found: dict[str, str] = {}
    if os.environ.get(LOG_FORMAT):
        found[LOG_FORMAT] = log_format_in(os.environ)
    if folder := os.environ.get(TLS):
        found[TLS] = os.path.normpath(Path(folder).absolute())
    return {name: value for name, value in found.items() if name not in config.env}


def uses_of_settings(settings: dict[str, str]) -> list[PathUse]:
    return [PathUse(TLS, settings[TLS], service) for service in ("params", "trainer") if TLS in settings]


def warn_of_missing_keys(job: AnyJob, scheduler: Scheduler) -> None:
    passed = {*scheduler.config.secrets, *scheduler.config.env}
    if os.environ.get(REDIS_URL) and REDIS_URL not in passed:
        log.warning("the job gets a Redis of its own; to use yours, add %s to launch.secrets", REDIS_URL)
    if scheduler.INHERITS_SHELL:
        return
    keys = {login: use.key for use in locations_of(job) if (login := _login_for(use.path))}
    for login, key in keys.items():
        if names := [name for name in login.variables if os.environ.get(name) and name not in passed]:
            here = ", ".join(names)
        elif login.file and passed.isdisjoint(login.variables) and (Path.home() / login.file).exists():
            here = f"~/{login.file}"
        else:
            continue
        log.warning(
            "%s is reached from here with %s, which the job does not get. "
            "Unless it needs no keys or has a role of its own, name its variables in launch.secrets.",
            key,
            here,
        )


def _login_for(location: str) -> _Login | None:
    if "://" in location:
        return _LOGINS.get(location.partition("://")[0].rpartition("::")[2])
    return None if location.startswith("/") or location == "bytes" else _LOGINS["hf"]
