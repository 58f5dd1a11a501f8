"""Reads a run folder's checkpoints and deltas. It blocks, and so runs beside the event loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from paceline.base.errors import InputError
from paceline.checkpoint.deltas import DeltaManifest
from paceline.checkpoint.run_folder import MODEL
from paceline.checkpoint.shard_file import CheckpointReader, DamagedCheckpoint, Values
from paceline.checkpoint.store import CheckpointId
from paceline.checkpoint.weights_file import WEIGHTS_FILE
from paceline.config.train import Device
from paceline.model.prediction import Predictor
from paceline.model.recipe import Recipe
from paceline.model.restored_model import RestoredModel, restore, restore_export, restoring
from paceline.model.trained_run import TrainedRun
from paceline.tables.sparse.row_changes import RowChanges, read_changes
from paceline.wire.messages.model import Stored
from paceline_server.versions import Version, plan_update

log = logging.getLogger(__name__)

_QUICK_BYTES = 8 << 20
_DELTA_PATIENCE = 3
"""For how many of its intervals a delta is waited for, before a checkpoint is loaded in its place."""


class Delta(NamedTuple):
    """All of it is in memory and checked, so that applying it cannot fail halfway."""

    version: Version
    dense: dict[str, list[Values]]
    tables: dict[str, RowChanges]

    def read(self, tensor: str, start: int, stop: int, slot: str | None = None) -> Iterator[Values]:
        return iter(self.dense.get(tensor, ()))


class ServedModel:
    def __init__(self, restored: RestoredModel, version: Version | None) -> None:
        restored.load_tables()
        self._restored, self.version, self.predictor = restored, version, Predictor(restored)
        self._state = restored.tensor_state()
        self.is_quick = restored.job.data.kind == "table" and restored.layout.size <= _QUICK_BYTES
        if type(restored.recipe).predict is Recipe.predict:
            raise InputError(f"{type(restored.recipe).__name__} cannot predict; give it a `predict` method")

    @property
    def step(self) -> int:
        return self._restored.recipe._step

    def apply(self, delta: Delta) -> None:
        for name, changes in delta.tables.items():
            self._restored.tables.apply(name, changes)
        self._state.restore(delta)
        self.version, self._restored.recipe._step = delta.version, delta.version.id.step


class Follower:
    def __init__(self, trained: TrainedRun, exported: str | None, device: Device | None) -> None:
        self.refused = 0
        self._trained, self._run, self._exported, self._device = trained, trained.run, exported, device
        self._deltas: dict[CheckpointId, tuple[DeltaManifest, Stored]] = {}
        self._checkpoints: list[CheckpointId] = []
        self._checkpoint: Version | None = None
        self._damaged: set[str] = set()
        self._last_refused: CheckpointId | None = None
        self._news_at = time.monotonic()

    def news(self, served: ServedModel | None) -> ServedModel | list[Delta]:
        """A model to serve in its place, or deltas for it."""
        if self._exported:
            return (
                []
                if served
                else ServedModel(restore_export(self._trained, self._exported, self._device), None)
            )
        self._look()
        if not (served or self._checkpoints) and self._run.files.exists(f"{MODEL}/{WEIGHTS_FILE}"):
            with restoring(self._trained, None, self._device) as (restored, _):
                return ServedModel(restored, None)
        waits = time.monotonic() - self._news_at < _DELTA_PATIENCE * (self._trained.job.delta_seconds or 0)
        manifests = {delta: manifest for delta, (manifest, _) in self._deltas.items()}
        is_best = bool(self._trained.job.train.keep_best)
        found = plan_update(
            served.version if served else None, self._checkpoint, {} if is_best else manifests, waits=waits
        )
        if found.refused and found.refused != self._last_refused:
            log.warning("refusing the delta of step %d, whose base this server lacks", found.refused.step)
            self.refused, self._last_refused = self.refused + 1, found.refused
        if not found.checkpoint:
            return [self._read(delta) for delta in found.deltas[:1]]
        try:
            model = ServedModel(
                restore(self._trained, *self._run.checkpoints.open(found.checkpoint.id), self._device),
                found.checkpoint,
            )
        except DamagedCheckpoint:
            self._damaged.add(found.checkpoint.id.name)
            raise
        for delta in found.deltas:
            model.apply(self._read(delta))
        return model

    def _look(self) -> None:
        run, known = self._run, self._deltas
        listed = (each for each in run.deltas.listed() if run.deltas.url(each) not in self._damaged)
        self._deltas = {}
        for delta in listed:
            with suppress(DamagedCheckpoint):
                if opened := known.get(delta) or run.deltas.open(delta):
                    self._deltas[delta] = opened
        checkpoints = [each for each in run.checkpoints.committed() if each.name not in self._damaged]
        if self._deltas.keys() - known.keys():
            self._news_at = time.monotonic()
        if checkpoints != self._checkpoints or self._trained.job.train.keep_best:
            best = self._trained.step_or_best(None)
            newest = next((each for each in checkpoints if best in (None, each.step)), None)
            if newest != (self._checkpoint and self._checkpoint.id):
                self._checkpoint = newest and Version(
                    newest, run.checkpoints.open(newest)[0].position.version
                )
            self._checkpoints = checkpoints

    def _read(self, delta: CheckpointId) -> Delta:
        manifest, stored = self._deltas[delta]
        reader, model = CheckpointReader(stored.averaged()), self._trained.pins.model
        try:
            dense = {each.name: list(reader.read(each.name, 0, each.count)) for each in model.tensors}
            tables = {
                each.name: read_changes(reader, each.name, each.config.dim, range(len(manifest.files)))
                for each in model.tables
            }
        except DamagedCheckpoint:
            self._damaged.add(stored.folder)
            raise
        return Delta(Version(delta, manifest.version), dense, tables)
