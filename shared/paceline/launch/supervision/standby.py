"""A process that is started ahead of need. It makes its imports, and waits on a socket to be released."""

import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import wait
from pathlib import Path

from paceline.base.terminal import echo
from paceline.base.worker_thread import WorkerThread
from paceline.launch.supervision.child_processes import ChildProcesses

_SOCKET = "PACELINE_STANDBY_SOCKET"


class Standby:
    def __init__(
        self, group: ChildProcesses, command: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            descriptor = theirs.fileno()
            self.process = group.spawn(command, {**environment, _SOCKET: str(descriptor)}, log, [descriptor])

    @property
    def is_preparing(self) -> bool:
        """On a busy machine, a new process would then be ready sooner."""
        return not wait([self._socket], timeout=0)

    def release(self, log: Path) -> bool:
        """Returns whether it was still there."""
        with self._socket, suppress(ConnectionError):
            self._socket.recv(1)
            self._socket.sendall(bytes(log))
            return True
        self.process.wait()
        return False


def wait_if_standby(prepare: Callable[[], object]) -> None:
    """In the process itself. From its release on, its output goes to the log that it is told."""
    if descriptor := os.environ.pop(_SOCKET, None):
        with closing(WorkerThread("standby", _use_idle_time)) as thread:
            thread.submit(prepare).result()
        with socket.socket(fileno=int(descriptor)) as launcher, launcher.makefile("rb") as orders:
            launcher.sendall(b"\n")
            echo(f"process {os.getpid()} stands by", flush=True)
            if not (log := orders.read()):
                sys.exit(0)
        with Path(os.fsdecode(log)).open("ab") as output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())


def _use_idle_time() -> None:
    """So that no trainer waits for the imports. It cannot be undone, and only Linux limits it to a thread."""
    if sys.platform == "linux":
        os.nice(19)
