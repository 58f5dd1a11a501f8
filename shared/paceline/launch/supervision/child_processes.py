"""Child processes that cannot outlive their parent, however it ends.

They run in one process group with a small shell, which waits for the end of a pipe that only the parent
holds. Then it deletes the group's private folder and kills the group, frozen members included. The group
is not the terminal's, so Ctrl-C reaches the parent alone.
"""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from paceline.launch.redis_server import private_folder

Process = subprocess.Popen[bytes]

_GUARD = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'


class ChildProcesses:
    def __enter__(self) -> Self:
        self.folder = private_folder()
        self._guard = self._start_guard(group=0)
        self._group = self._guard.pid
        self._children: list[Process] = []
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_all()
        self.keep_guarded()
        self._guard.communicate(b"\n")  # A fork of this process may be holding the pipe open.

    def spawn(
        self, command: Sequence[str], environment: Mapping[str, str], log: Path, inherit: Sequence[int] = ()
    ) -> Process:
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=self._group,
                pass_fds=inherit,
            )
        self._children = [*(each for each in self._children if each.returncode is None), child]
        return child

    def kill_all(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()

    def keep_guarded(self) -> None:
        """Replace the guard if it was killed. It is reaped only then, so that the group lives on."""
        if psutil.Process(self._guard.pid).status() == psutil.STATUS_ZOMBIE:
            dead, self._guard = self._guard, self._start_guard(self._group)
            dead.communicate()

    def _start_guard(self, group: int) -> Process:
        return subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "paceline-guard", str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=group,
        )


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}" if status else "has left"
    return f"was killed by {signal.Signals(-status).name if -status in signal.valid_signals() else -status}"
