"""Runs a subcommand in a process of its own, for work that needs torch or must outlive the caller."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from paceline.base.errors import error_for
from paceline.launch.service_commands import ERROR_FILE_FLAG, command_of
from paceline.launch.supervision.child_processes import describe_exit
from paceline.launch.supervision.error_file import read_error_file

_POLL_SECONDS = 0.1


def run_subcommand(
    service: str, name: str, *arguments: object, detach_when: Callable[[int], bool] | None = None
) -> str:
    """Returns what it printed, or raises its error. It must take an error file.

    With `detach_when`, which is given the process's id, it is left running as soon as that holds.
    """
    with TemporaryFile() as output, TemporaryFile() as warnings, TemporaryFile() as error_file:
        error_path = Path(f"/dev/fd/{error_file.fileno()}")
        process = subprocess.Popen(
            command_of(service, name, f"{ERROR_FILE_FLAG}={error_path}", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if detach_when else output,
            stderr=warnings,
            pass_fds=[error_file.fileno()],
            start_new_session=bool(detach_when),
        )
        try:
            while process.poll() is None and not (detach_when and detach_when(process.pid)):
                time.sleep(_POLL_SECONDS)
        except BaseException:  # As on Ctrl-C. The caller would never learn that the process is running.
            process.terminate()
            process.wait()
            raise
        if status := process.returncode:
            crash = f"the {service}'s `{name}` {describe_exit(status)}\n{_text_of(warnings)}".strip()
            error_file.seek(0)
            raise read_error_file(error_path) or error_for(status, crash)
        threading.Thread(target=process.wait, daemon=True).start()
        sys.stderr.write(_text_of(warnings))
        return _text_of(output)


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
