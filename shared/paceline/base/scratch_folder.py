"""A temporary folder that goes with its process, however that ends."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_GUARD = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"'


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A small shell deletes it at the end of a pipe that only this process holds.

    The shell has a session of its own, so it outlasts a kill of this process's whole group.
    """
    folder = tempfile.mkdtemp(prefix="paceline-scratch-")
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, "paceline-guard", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as guard:
        try:
            yield Path(folder)
        finally:
            guard.communicate(b"\n")  # A fork of this process may be holding the pipe open.
