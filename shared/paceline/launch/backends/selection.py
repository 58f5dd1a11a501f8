"""From the value of `--on` to its back end. Each loads only when it is chosen."""

from importlib import import_module
from typing import get_args

from paceline.base.errors import InputError, suggest
from paceline.config.launch import LaunchConfig, On
from paceline.launch.backends.base import Backend, Scheduler


def backend_for(on: str, config: LaunchConfig | None = None) -> Backend:
    if on not in get_args(On):
        raise InputError(f"there is no back end {on!r}. {suggest(on, get_args(On))}")
    backend: Backend = getattr(import_module(f"paceline.launch.backends.{on}"), on.title())(
        config or LaunchConfig()
    )
    return backend


def scheduler_for(on: str, config: LaunchConfig) -> Scheduler:
    backend = backend_for(on, config)
    assert isinstance(backend, Scheduler)
    return backend
