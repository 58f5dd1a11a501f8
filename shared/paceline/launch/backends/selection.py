"""From the value of `--on` to its back end. Each loads only when it is chosen."""

from importlib import import_module
from typing import get_args

from paceline.base.errors import InputError, suggest
from paceline.config.launch import LaunchConfig, On
from paceline.launch.backends.base import Scheduler


def check_backend_name(on: str) -> None:
    if on not in get_args(On):
        raise InputError(f"there is no back end {on!r}. {suggest(on, get_args(On))}")


def scheduler_for(on: str, config: LaunchConfig) -> Scheduler:
    kind: type[Scheduler] = getattr(import_module(f"paceline.launch.backends.{on}"), on.title())
    return kind(config)
