"""Runs one container's command, and exits so that `restart: on-failure` does the right thing.

- Until the job has ended, any exit of the command is a failure, so it is started again.
- Once it has ended, however it did, the command is stopped or not even started, and the exit status is 0.
- An error that a restart cannot mend ends the job. So does a command that keeps dying between checkpoints.
- Redis goes last, so that the others can say their farewells.
"""

import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from paceline.base.errors import InputError, JobError, PacelineError
from paceline.base.terminal import echo
from paceline.checkpoint.document import Document
from paceline.checkpoint.run_folder import Summary
from paceline.config.grace_period import GRACE_SECONDS
from paceline.dashboard.overview import read_overview
from paceline.launch.exit_report import read_last_words
from paceline_launcher.compose.state import POLL_SECONDS, State
from paceline_launcher.restart_policy import Slot, describe_exit


class Exits(Document):
    step: int = 0
    """Of the newest checkpoint, when the last of them came."""
    exits: int = 0
    crashes: int = 0


def keep_service(state: State, command: Sequence[str]) -> int:
    last_words = state.path / f"{socket.gethostname()}.last-words"

    def find_error(status: int) -> PacelineError | None:
        if error := read_last_words(last_words):
            return error
        if status == InputError.exit_status:
            return InputError(f"{command[0]} refused its arguments; see its container's log")
        return None

    with state.busy():
        told = [*command, f"--last-words={last_words}"]
        return _keep(state, command[0], told, lambda: bool(state.ending()), find_error)


def keep_redis(state: State, command: Sequence[str]) -> int:
    return _keep(state, "Redis", command, lambda: bool(state.ending()) and state.is_idle(), lambda _: None)


def _keep(
    state: State,
    name: str,
    command: Sequence[str],
    must_go: Callable[[], bool],
    find_error: Callable[[int], PacelineError | None],
) -> int:
    if _has_ended(state):
        echo(f"the job has ended, so {name} is not started")
        return 0
    status, received = _run(command, must_go)
    if _has_ended(state):
        return 0
    if received:
        return 128 + received
    step = _saved_step(state)
    if error := find_error(status) or _count_exit(state, name, status, step):
        state.end(Summary(state="failed", steps=step).failed_with(error))
        return 0
    echo(f"{name} {describe_exit(status)} before the job's end")
    return 128 - status if status < 0 else status or 1


def _run(command: Sequence[str], must_go: Callable[[], bool]) -> tuple[int, int]:
    """The command's exit status, and the signal that this process was sent, or 0."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    with subprocess.Popen(command) as process:
        while process.poll() is None and not received and not must_go():
            time.sleep(POLL_SECONDS)
        process.terminate()
        try:
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
    return process.returncode, received[0] if received else 0


def _has_ended(state: State) -> bool:
    """The coordinator writes its summary before it dismisses anyone. An earlier launch's has been removed."""
    with suppress(OSError):  # A store that is away is asked again by the next process that exits.
        if not state.ending() and (summary := state.run_folder().read_summary()):
            state.end(summary)
    return state.ending() is not None


def _saved_step(state: State) -> int:
    with suppress(OSError):
        folder = state.run_folder()
        return max(folder.checkpoints.last_sound_step(), read_overview(folder).step)
    return 0


def _count_exit(state: State, name: str, status: int, step: int) -> JobError | None:
    file = f"{socket.gethostname()}.exits"
    before = Exits.load(raw, state.files.url(file)) if (raw := state.files.read(file)) else Exits()
    before = before if before.step >= step else Exits(step=step)
    slot = Slot(name, 0, exits=before.exits, crashes=before.crashes)
    slot.note_exit(status, time.monotonic())
    state.files.write(file, Exits(step=before.step, exits=slot.exits, crashes=slot.crashes).dump())
    if not slot.is_hopeless:
        return None
    return JobError(
        f"{name} has ended {slot.exits} times while training stood still, "
        f"and last {describe_exit(status)}; see its container's log"
    )
