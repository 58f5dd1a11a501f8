"""The workers of `python train.py`, which is one, and of torchrun. They need no Redis and no coordinator.

A lost worker ends the others too, and the next start resumes from the last checkpoint.
"""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from paceline.base.errors import JobError, PacelineError
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.checkpoint.checks_record import Checks, Disagreement
from paceline.checkpoint.folder_lease import RENEW_SECONDS
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import SUMMARY, GenerationClaim, RunFolder, Summary
from paceline.checkpoint.shard_file import CheckpointReader, DamagedCheckpoint
from paceline.checkpoint.start_refusals import already_running
from paceline.client.training.peers import BoundaryRequest, Peers, RestorableState
from paceline.collective.audit import ComputedWrongly
from paceline.collective.group import Group
from paceline.collective.network_interface import choose_interface
from paceline.collective.state_transfer import PeerReader
from paceline.config.job import ScriptJob
from paceline.service.admission import ACCEPT, differences, variables_to_match
from paceline.service.options import ServeOptions
from paceline.service.script_identity import check_same_script, pin_script
from paceline.wire.messages.admission import Arithmetic
from paceline.wire.messages.model import ModelIdentity
from paceline.wire.messages.scripts import ScriptDescribed

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 5.0


class FixedPeers(Peers):
    def __init__(self) -> None:
        super().__init__()
        is_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self._rank, self._size = (
            (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")) if is_under_torchrun else (0, 1)
        )
        self._handlers: dict[int, Any] = {}
        self._signal, self._released = 0, threading.Event()
        if self._rank:
            sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115

    @property
    def is_main(self) -> bool:
        return not self._rank

    def resolve_settings(self, declared: ScriptJob) -> ScriptJob:
        return declared

    def join(self, folder: RunFolder, script: ScriptDescribed, state: RestorableState) -> None:
        self._folder, self._state, self._group = folder, state, self._connect(state)
        self.names = [f"worker {rank}" for rank in range(self._size)]
        checks = self._admit(folder, ScriptJob.parse(script.job))
        if self.is_main:
            self._claim()
            folder.write_checks(checks)
            folder.discard_void_checkpoints()
            pin_script(folder, script)
        own = self.generation, script.model.identity.model_dump(), torch.get_num_threads()
        self.generation, identity, threads = self._group.all_gather_values(own)[0]
        check_same_script(script.model.identity, ModelIdentity.model_validate(identity))
        torch.set_num_threads(threads)
        if self.is_main:
            self._restore()
            if self._group.peers:
                state.send(self._group, self._group.peers)
        else:
            state.restore(PeerReader(self._group, 0))
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                each: signal.signal(each, self._on_signal) for each in (signal.SIGINT, signal.SIGTERM)
            }
            os.register_at_fork(after_in_child=self._restore_handlers)

    def go_back(self, wrong: ComputedWrongly) -> NoReturn:
        position, hosts = (
            self._state.position,
            dict(zip(self.names, self._group.all_gather_values(socket.gethostname()), strict=True)),
        )
        place = {
            "batch": wrong.batch,
            "step": position.step + 1,
            "back_to": position.verified_step_of(""),
            "generation": self.generation,
        }
        if self.is_main:
            checks = self._folder.read_checks()
            found = (Disagreement(member=each, host=hosts[each], **place) for each in wrong.trainers)
            self._folder.write_checks(
                checks.model_copy(update={"disagreements": (*checks.disagreements, *found)})
            )
        self._group.all_gather(b"\0")
        raise JobError(
            f"{wrong}, on {hosts[wrong.trainers[0]]}. Start the job again without that device, and it goes "
            f"back to step {place['back_to']} or before."
        )

    def attempts(self) -> Iterator[Group]:
        self._is_committed = False
        yield self._group
        if not self._is_committed:
            raise JobError(
                "another worker is lost. Start all again, and they resume from the last checkpoint."
            )

    def hold(self) -> None:
        pass

    def commit(self) -> None:
        self._is_committed = True

    def wait_between_steps(self) -> None:
        position = self._state.position
        self.end(Summary.at(position, "stopped"))
        self._tell(f"stopped at step {position.step}; run the same command to resume")
        raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def publish(self, line: Json, total_steps: int | None) -> None:
        pass

    def end(self, summary: Summary) -> None:
        if self.is_main:
            self._folder.write_summary(summary)
        if summary.weights_sha256 and not self._released.is_set():
            self._tell(f"finished {summary.steps} steps, in {self._folder.location}")
            self._tell(f"weights sha256: {summary.weights_sha256}")
        self._released.set()
        self._restore_handlers()
        self._group.close()
        self._group.wait_closed(_CLOSING_SECONDS)

    def fail(self, summary: Summary) -> None:
        if self.generation and not self._released.is_set():
            with suppress(JobError):  # On a full disk, the script's own error is the one to show.
                self.end(summary)

    def exit(self, error: PacelineError) -> NoReturn:
        sys.stdout.flush()
        echo(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_status)

    def _admit(self, folder: RunFolder, job: ScriptJob) -> Checks:
        """No worker can be left out here, or start itself again."""
        checks = folder.read_checks() if folder.checkpoints.committed() else Checks()
        first = Arithmetic.model_validate(self._group.all_gather_values(self.arithmetic.model_dump())[0])
        expected = (checks := checks.expecting("trainer", first)).expected_of("trainer")
        if job.train.deterministic and (problem := differences(self.arithmetic, expected)):
            variables = " ".join(map("=".join, variables_to_match(self.arithmetic, expected).items()))
            match = f"`paceline run` tries to match them{f', with {variables}' if variables else ''}"
            raise JobError(f"this process does not compute the run's bits: {problem}. {match}. {ACCEPT}")
        return checks

    def _connect(self, state: RestorableState) -> Group:
        store = None
        if self._size > 1:
            choose_interface(ServeOptions())
            attempt = f"paceline-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
            store = PrefixStore(attempt, next(rendezvous("env://"))[0])
        group = Group(store, self._rank, self._size)
        group.connect(state.device)
        return group

    def _claim(self) -> None:
        folder = self._folder
        claim = GenerationClaim.of_this_process(folder=folder.location, job_id="", redis="", bus="")
        generation = folder.generations.newest() + 1
        if (holder := live_launch(folder) or folder.live_generation()) or not folder.generations.claim(
            generation, claim
        ):
            raise already_running(folder, holder)
        folder.files.remove(SUMMARY)
        folder.files.reserve(SUMMARY)
        if not folder.checkpoints.committed():
            folder.unpin()
        self.generation = generation

        def renew() -> None:
            while not self._released.wait(RENEW_SECONDS):
                with suppress(OSError):
                    folder.files.write(
                        folder.generations.file(generation), claim.renew().dump(), durable=False
                    )

        threading.Thread(target=renew, name="lease", daemon=True).start()

    def _restore(self) -> None:
        store = self._folder.checkpoints
        for checkpoint in (committed := store.committed()):
            try:
                self._state.restore(CheckpointReader(store.open(checkpoint)[1]))
            except DamagedCheckpoint as damage:
                log.warning("the checkpoint of step %d is damaged: %s", checkpoint.step, damage)
                store.mark_damaged(checkpoint, str(damage))
            else:
                store.unmark(checkpoint)
                self._tell(f"resuming from the checkpoint of step {checkpoint.step}")
                return
        if committed:
            raise JobError(f"every checkpoint in {self._folder.location} is damaged")

    def _on_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT and self._size == 1:  # torchrun passes Ctrl-C on again.
            raise KeyboardInterrupt
        self._signal, self.request = number, BoundaryRequest.STOP
        if self.is_main:
            os.write(2, b"stopping, after a checkpoint\n")

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._handlers = {}

    def _tell(self, text: str) -> None:
        if self.is_main:
            echo(text, file=sys.stderr)
