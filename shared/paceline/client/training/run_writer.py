"""Writes a script's run folder. The workers share a checkpoint's tensors, and the main one does the rest.

Files are written in the background, from a copy, and their manifest at a later boundary between two steps.
"""

import logging
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from paceline.base.errors import JobError, PeerFault
from paceline.base.values import Json
from paceline.base.worker_thread import WorkerThread
from paceline.checkpoint.failures import CheckpointFailures
from paceline.checkpoint.metrics_log import MetricsLog
from paceline.checkpoint.run_folder import MODEL, RunFolder
from paceline.checkpoint.saver import Snapshot
from paceline.checkpoint.shard_file import write_shard_file
from paceline.checkpoint.store import CHECKPOINT_SECONDS, CheckpointId, Manifest
from paceline.client.training.peers import Peers, agree_on
from paceline.client.training.script_state import ScriptState, StateSnapshot
from paceline.collective.group import Group
from paceline.config.train import TrainConfig
from paceline.model.export_folder import write_model
from paceline.service.spans import span
from paceline.storage.folder import open_folder
from paceline.tables.dense.layout import lay_out, share_out
from paceline.wire.messages.model import ShardFile

log = logging.getLogger(__name__)


class _Writing(NamedTuple):
    checkpoint: CheckpointId
    manifest: Manifest
    file: Future[ShardFile]


class RunWriter:
    def __init__(self, folder: RunFolder, train: TrainConfig, state: ScriptState, peers: Peers) -> None:
        self._folder, self._train, self._state, self._peers = folder, train, state, peers
        self._thread = WorkerThread("checkpoint")
        self._generation = self._tried = 0
        self._failures = CheckpointFailures()
        self._finished_at = time.monotonic()
        self._writing: _Writing | None = None
        self._metrics: MetricsLog | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None

    @property
    def has_written(self) -> bool:
        return self._writing is not None and self._writing.file.done()

    @property
    def is_due(self) -> bool:
        if every := self._train.checkpoint_every:
            return self._state.position.step // every > self._tried // every
        return not self._writing and time.monotonic() - self._finished_at >= CHECKPOINT_SECONDS

    def catch_up(self, group: Group) -> None:
        """With the generation, which drops a checkpoint in hand, and with the lines of the metrics."""
        step, lines = self._state.position.step, self._state.unsaved_lines
        try:
            if self._generation != self._peers.generation:
                self.close()
                saved = (
                    self._folder.checkpoints.last_sound_step() if self._folder.checkpoints.committed() else -1
                )
                self._peers.saved_step, self._tried = saved, max(saved, 0)
                if not group.rank:
                    self._check_generation()
                    self._metrics = MetricsLog(self._folder.files, step, lines)
                self._generation = self._peers.generation
            if self._metrics and self._metrics.last_step < step:
                self._metrics.append(lines[-1])
        except PeerFault:
            raise
        except OSError as error:
            raise JobError(f"cannot write the metrics in {self._folder.location}: {error}") from None

    def begin_checkpoint(self, group: Group, capture: StateSnapshot) -> None:
        position = self._state.position
        checkpoint, self._tried = CheckpointId(position.step, self._generation), position.step
        names = (
            each.tensor.name for each in share_out(lay_out(capture.specs).pieces, group.size)[group.rank]
        )
        with span("snapshot", position.step):
            snapshot = Snapshot.of(
                f"rank-{group.rank}.bin", capture.values(names, with_contents=not group.rank)
            )
        file = self._thread.submit(
            write_shard_file, self._folder.checkpoints.url(checkpoint), snapshot.name, snapshot.state
        )
        self._writing = _Writing(
            checkpoint, Manifest(position=position, optimizer="", tensors=capture.specs, files=()), file
        )
        if not snapshot.is_copy:
            file.exception()

    def end_checkpoint(self, group: Group, *, is_required: bool = False) -> None:
        """Wait for every worker's file, and commit them."""
        assert self._writing
        checkpoint, manifest, file = self._writing
        files = agree_on(
            group, "a checkpoint", str(error) if (error := file.exception()) else file.result().model_dump()
        )
        problem = agree_on(
            group, "a checkpoint", None if group.rank else self._commit(checkpoint, manifest, files)
        )[0]
        self._writing, self._finished_at = None, time.monotonic()
        if not (warning := self._failures.record(checkpoint.step, problem, is_required=is_required)):
            self._peers.saved_step = checkpoint.step
            self._state.unsaved_lines = [
                each for each in self._state.unsaved_lines if each["step"] > checkpoint.step
            ]
        elif not group.rank:
            log.warning("%s", warning)

    def write_model(self) -> str:
        """From the newest checkpoint. Returns the SHA-256 of the weights."""
        self._check_generation()
        store = self._folder.checkpoints
        checkpoint = next(each for each in store.committed() if each.step == self._state.position.step)
        try:
            return write_model(
                *store.open(checkpoint), {}, open_folder(self._folder.files.url(MODEL)), overwrite=True
            )
        except OSError as error:
            raise JobError(f"cannot write the model in {self._folder.location}: {error}") from None

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        self._metrics = self._writing = None

    def _commit(self, checkpoint: CheckpointId, manifest: Manifest, files: list[Json | str]) -> str | None:
        """Returns what went wrong, if anything did."""
        assert self._metrics
        self._check_generation()
        store, problem = (
            self._folder.checkpoints,
            next((each for each in files if isinstance(each, str)), None),
        )
        try:
            if not problem:
                self._metrics.publish()
                store.commit(
                    checkpoint,
                    manifest.model_copy(update={"files": tuple(map(ShardFile.model_validate, files))}),
                )
        except OSError as error:
            problem = str(error)
        with suppress(OSError):  # The next one tries again.
            if problem:
                store.discard(checkpoint)
            else:
                self._folder.prune(self._train.keep_checkpoints, self._generation, manifest.position)
        return problem

    def _check_generation(self) -> None:
        if self._folder.generations.newest() > self._peers.generation:
            raise PeerFault("a later generation has been claimed")
