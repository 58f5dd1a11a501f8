"""Passes a model command on to `paceline-trainer`, so that the launcher never imports torch."""

import signal
import subprocess
import sys

from paceline.base.errors import JobError
from paceline.launch.service_commands import command_of
from paceline.launch.supervision.child_processes import describe_exit


def run_trainer_tool(name: str, *arguments: str | None, **options: object) -> int:
    """It prints its own output and errors. Returns its exit status."""
    flags = [f"--{flag}={value}" for flag, value in options.items() if value not in (None, "")]
    given = [each for each in arguments if each is not None]
    sys.stdout.flush()
    status = subprocess.run(command_of("trainer", name, *flags, "--", *given)).returncode
    if status < 0:
        hint = "; the machine may have run out of memory" if status == -signal.SIGKILL else ""
        raise JobError(f"`paceline-trainer {name}` {describe_exit(status)}{hint}")
    return status
