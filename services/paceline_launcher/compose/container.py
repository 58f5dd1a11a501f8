"""Runs one container's command once, and exits so that `restart: on-failure` does the right thing.

- Until the job has ended, any exit of the command is a failure, so Compose starts the container again.
- Once it has ended, however it did, the command is stopped or not even started, and the exit status is 0.
- Where the restart policy gives up, the job ends. The policy's counts are kept in a file between starts.
- Redis is stopped last, so that the services can announce that they leave.
"""

import asyncio
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from paceline.base.errors import InputError, PacelineError
from paceline.base.tasks import first
from paceline.base.terminal import echo
from paceline.checkpoint.json_file import Document
from paceline.checkpoint.run_folder import Summary
from paceline.config.grace_period import GRACE_SECONDS
from paceline.config.load import names_script
from paceline.dashboard.overview import read_overview
from paceline.launch.service_commands import ERROR_FILE_FLAG
from paceline.launch.supervision.restart_policy import ProcessSlot, RestartPolicy
from paceline.launch.supervision.supervisor import SupervisedProcess, Supervisor, on_stop_signals
from paceline_launcher.compose.state import POLL_SECONDS, ComposeState

_NOT_FOR_SCRIPTS = ("paceline-loader", "paceline-tokenizer", "paceline-params")


class ExitCounts(Document):
    step: int = 0
    """The furthest step at any of these exits."""
    exits: int = 0
    crashes: int = 0


def supervise(*command: str, state: ComposeState) -> int:
    if command[0] in _NOT_FOR_SCRIPTS and names_script(state.job_file):
        echo(f"a script needs no {command[0]}")
        return 0
    error_file = state.path / f"{socket.gethostname()}.error"
    command = (*command, f"{ERROR_FILE_FLAG}={error_file}")
    with state.busy(), state.place_among(Path(command[0]).name) as place:
        os.environ.setdefault("LOCAL_RANK", str(place))  # A trainer takes that GPU, as under torchrun.
        return asyncio.run(_supervise(state, command[0], command, error_file, lambda: True))


def supervise_redis(*command: str, state: ComposeState) -> int:
    return asyncio.run(_supervise(state, "redis", command, None, state.is_idle))


async def _supervise(
    state: ComposeState,
    name: str,
    command: Sequence[str],
    error_file: Path | None,
    may_stop: Callable[[], bool],
) -> int:
    """Returns the container's exit status. After the job's end, the command runs until `may_stop`."""

    def start(slot: ProcessSlot) -> SupervisedProcess:
        return SupervisedProcess(slot, name, subprocess.Popen(command), error_file=error_file)

    async def until_stopped() -> None:
        while not (signals or (state.ending() and may_stop())):
            await asyncio.sleep(POLL_SECONDS)
            supervisor.wake()

    if _has_ended(state):
        echo(f"the job has ended, so {name} is not started")
        return 0
    supervisor, signals = Supervisor(RestartPolicy({name: 1}), start, echo), list[int]()
    on_stop_signals(signals.append)
    child = await first(supervisor.next_exit(), until_stopped())
    if not child:
        await supervisor.terminate(GRACE_SECONDS)
        supervisor.kill()
    if _has_ended(state):
        return 0
    if signals or not child:
        return 128 + signals[0]
    step, status = _saved_step(state), child.process.returncode
    if error := _handle_exit(state, supervisor, child, step):
        state.end(Summary(state="failed", steps=step).failed_with(error))
        return 0
    return 128 - status if status < 0 else status or 1


def _handle_exit(
    state: ComposeState, supervisor: Supervisor, child: SupervisedProcess, step: int
) -> PacelineError | None:
    if child.error_file and child.process.returncode == InputError.exit_status and not child.reported_error():
        return InputError(f"{child.member} refused its arguments; see its container's log")
    file, slot = f"{socket.gethostname()}.exits", child.slot
    before = ExitCounts.load(raw, state.files.url(file)) if (raw := state.files.read(file)) else ExitCounts()
    if step <= before.step:
        slot.exits, slot.crashes = before.exits, before.crashes
    error = supervisor.handle_exit(child)
    counts = ExitCounts(step=max(step, before.step), exits=slot.exits, crashes=slot.crashes)
    state.files.write(file, counts.dump())
    return error


def _has_ended(state: ComposeState) -> bool:
    """The coordinator writes its summary before it dismisses anyone. An earlier launch's has been removed."""
    with suppress(OSError):  # A store that is away is asked again by the next process that exits.
        if not state.ending() and (summary := state.run_folder().read_summary()):
            state.end(summary)
    return state.ending() is not None


def _saved_step(state: ComposeState) -> int:
    with suppress(OSError):
        folder = state.run_folder()
        return max(folder.checkpoints.last_sound_step(), read_overview(folder).step)
    return 0
