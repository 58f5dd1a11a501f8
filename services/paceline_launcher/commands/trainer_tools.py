"""Runs the trainer's own tools."""

import signal
import subprocess
import sys

from paceline.base.errors import JobError
from paceline.launch.service_commands import command_of
from paceline_launcher.restart_policy import describe_exit


def run_trainer_tool(tool: str, *targets: object, **options: object) -> int:
    """Whatever needs torch is a subcommand of the trainer. Returns its exit status."""
    flags = [f"--{name}={value}" for name, value in options.items() if value not in (None, "")]
    sys.stdout.flush()
    status = subprocess.run(command_of("trainer", tool, *flags, "--", *targets)).returncode
    if status < 0:
        hint = "; the machine may have run out of memory" if status == -signal.SIGKILL else ""
        raise JobError(f"`paceline-trainer {tool}` {describe_exit(status)}{hint}")
    return status
