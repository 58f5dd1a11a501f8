"""A process that is started ahead of need. It makes its imports, and waits on a pipe to be released."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from paceline.base.terminal import echo
from paceline.launch.supervision.child_processes import ChildProcesses

_PIPE = "PACELINE_STANDBY_PIPE"


class Standby:
    def __init__(
        self, group: ChildProcesses, command: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        theirs, ours = os.pipe()
        self._pipe = os.fdopen(ours, "wb", buffering=0)
        try:
            self.process = group.spawn(command, {**environment, _PIPE: str(theirs)}, log, [theirs])
        finally:
            os.close(theirs)

    def release(self, log: Path) -> bool:
        """Returns whether it was still there."""
        with self._pipe, suppress(BrokenPipeError):
            self._pipe.write(bytes(log))
            return True
        self.process.wait()
        return False


def wait_if_standby(prepare: Callable[[], object]) -> None:
    """In the process itself. From its release on, its output goes to the log that it is told."""
    if descriptor := os.environ.pop(_PIPE, None):
        prepare()
        echo(f"process {os.getpid()} stands by", flush=True)
        with os.fdopen(int(descriptor), "rb") as pipe:
            if not (log := pipe.read()):
                sys.exit(0)
        with Path(os.fsdecode(log)).open("ab") as output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
