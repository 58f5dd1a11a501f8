"""Runs a script as `python` would, but as one of a job's workers, or only as far as its `Training`."""

import atexit
import faulthandler
import gc
import io
import logging
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from paceline.base.errors import InputError, JobError, PacelineError, error_for
from paceline.client.training.fixed_peers import FixedPeers
from paceline.client.training.peers import Peers
from paceline.config.job import ScriptJob
from paceline.model.device_faults import is_device_fault
from paceline.model.placement import Placement
from paceline.service.options import ServeOptions
from paceline.service.script_identity import overridden
from paceline.service.service import Service, serve
from paceline_trainer.malloc_tuning import keep_freed_memory
from paceline_trainer.script.script_service import ScriptService

_NO_LOOP = "{} has ended without looping over `paceline.Training(…).steps(…)`"


def serve_script(job: ScriptJob, options: ServeOptions, job_file: Path) -> None:
    """The service ends the process: when the job is over, or with the script's error."""
    faulthandler.enable()
    keep_freed_memory()
    script_service = _start_service(job, options, job_file)
    peers = Peers.launched = script_service.peers
    _leave_on_signals(script_service.ask_to_leave)
    sys.stdout = _ForwardedOutput(lambda text: script_service.prints.append(text) if peers.is_main else None)

    def wait_for_the_job() -> None:
        if peers.is_main and peers.phase == "after the loop" and not peers.failure.done():
            gc.collect()  # It closes the files that the script has left open.
            peers.phase = "ended"
            script_service.wake()
        threading.Event().wait()

    atexit.register(wait_for_the_job)  # It runs after all that the script registers.
    try:
        _run(job)
        if not peers.summary:
            raise InputError(_NO_LOOP.format(Path(job.script).name))
        if peers.summary.error:
            raise error_for(peers.summary.exit_status, peers.summary.error)
    except PacelineError as error:
        peers.exit(error)
    except Exception:  # A device's fault. The launcher starts another process, and its peers take the batch.
        traceback.print_exc()
        os._exit(1)


def script_settings(job: ScriptJob) -> ScriptJob:
    """With its `out` too, which is the script's own."""

    class Found(BaseException):
        pass

    class NoPeers(FixedPeers):
        def resolve_settings(self, declared: ScriptJob) -> NoReturn:
            raise Found(overridden(declared, job).model_copy(update={"out": declared.out}))

    Peers.launched = NoPeers()
    try:
        with redirect_stdout(io.StringIO()):
            _run(job)
    except Found as found:
        return found.args[0]  # type: ignore[no-any-return]
    raise InputError(_NO_LOOP.format(Path(job.script).name))


def _run(job: ScriptJob) -> None:
    if torch.cuda.is_available():
        Placement.of("cuda")  # From now on, "cuda" is this worker's own GPU.
    if Path(job.working_folder).is_dir():  # A scheduler's node may lack it.
        os.chdir(job.working_folder)
    sys.argv = [job.script, *job.arguments]
    sys.path.insert(0, str(job.code_folder))
    try:
        if job.module:
            runpy.run_module(job.module, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(job.script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            reason = f"status {ending.code}" if isinstance(ending.code, int) else ending.code
            raise JobError(
                f"{Path(job.script).name} exited with {reason}; `paceline logs` has its output"
            ) from None
    except PacelineError:
        raise
    except Exception as error:
        if is_device_fault(error):
            raise
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != job.script:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise JobError(f"the script raised an exception:\n{text}") from None


def _start_service(job: ScriptJob, options: ServeOptions, job_file: Path) -> ScriptService:
    started: Future[ScriptService] = Future()

    async def main(service: Service) -> None:
        root = logging.getLogger()
        for package in ("paceline", "paceline_trainer"):  # The root logger is the script's to set up.
            logger = logging.getLogger(package)
            logger.handlers, logger.propagate = root.handlers.copy(), False
        root.handlers.clear()
        script_service = ScriptService(service, job)
        await script_service.claim_main()
        started.set_result(script_service)
        await script_service.run()

    threading.Thread(
        target=serve, args=("trainer", options, job_file, main), name="service", daemon=True
    ).start()
    return started.result()


def _leave_on_signals(leave: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        before = signal.signal(number, lambda *_: leave())
        os.register_at_fork(after_in_child=partial(signal.signal, number, before))


class _ForwardedOutput(io.TextIOWrapper):
    """Standard output, whose whole lines also go to `forward`."""

    def __init__(self, forward: Callable[[str], None]) -> None:
        sys.stdout.flush()
        file = open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
        super().__init__(file, sys.stdout.encoding, "backslashreplace", line_buffering=True)
        self._forward, self._unfinished = forward, ""

    def write(self, text: str) -> int:
        lines, newline, rest = (self._unfinished + text).rpartition("\n")
        self._unfinished = rest.rpartition("\r")[2]
        if newline:
            self._forward(lines)
        return super().write(text)
