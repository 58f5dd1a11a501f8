"""Runs one of Paceline's own checks in a process of its own, so that the caller never loads torch."""

import subprocess
from collections.abc import Mapping

from paceline.base.errors import PacelineError, error_for


def rehearse(command: list[str], environment: Mapping[str, str] | None = None) -> str:
    """Returns what it printed, or raises its error."""
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
    )
    if result.returncode:
        raise error_of("the job's check", result.returncode, result.stderr)
    return result.stdout


def error_of(command: str, exit_status: int, stderr: str) -> PacelineError:
    """The error with which one of Paceline's commands has ended, without the warnings before it."""
    _, found, cause = f"\n{stderr}".partition("\nerror: ")
    said = (cause if found else stderr).strip()
    return error_for(exit_status, said or f"{command} ended with status {exit_status}")
