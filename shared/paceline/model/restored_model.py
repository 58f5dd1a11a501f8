"""A run's model in this process alone, with the weights of a checkpoint or of an export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import safetensors
import safetensors.torch
import torch

from paceline.base.errors import InputError
from paceline.checkpoint.reading import reading_checkpoint
from paceline.checkpoint.run_folder import MODEL
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.checkpoint.store import Manifest
from paceline.checkpoint.weights_file import WEIGHTS_FILE
from paceline.config.train import Device
from paceline.model.determinism import seed_everything
from paceline.model.replica import Replica
from paceline.model.served_tables import ServedTables
from paceline.model.trained_run import TrainedRun
from paceline.storage.folder import Folder, open_folder
from paceline.tables.sparse.export_file import StoredTable, read_table_file, table_file
from paceline.tables.sparse.keys import Floats, Keys
from paceline.wire.messages.model import Stored, tensors_digest


class RestoredModel(Replica):
    """Within `computing`, it is in eval mode and set up as the job's trainers were, but for `device`."""

    def __init__(
        self, trained: TrainedRun, device: Device | None, load_table: Callable[[str], tuple[Keys, Floats]]
    ) -> None:
        super().__init__(job := trained.job, classes=trained.pins.model.classes)
        self.description.identity.check_inputs(trained.pins.model.identity)
        self.job = job
        self.tables = ServedTables(load_table)
        self.read_rows = self.tables.read
        self.prepare(
            job.train.model_copy(
                update={"device": device or job.train.device, "compile": False, "parallel": "ddp"}
            )
        )

    def load_tables(self) -> None:
        """Now, while their files are sure to be there."""
        for table in self.description.tables:
            self.tables.store(table.name)

    @contextmanager
    def computing(self, seed: int) -> Iterator[None]:
        self.open(self.read_rows, training=False)
        seed_everything(seed)
        with torch.no_grad(), self.placement.autocast():
            yield


def restore(trained: TrainedRun, manifest: Manifest, stored: Stored, device: Device | None) -> RestoredModel:
    restored = RestoredModel(trained, device, lambda name: StoredTable(stored, name).whole())
    if restored.description.identity.tensors != tensors_digest(manifest.tensors):
        raise InputError(f"{trained.job.model.recipe} now builds another model than {stored.folder} holds")
    restored.tensor_state().restore(CheckpointReader(manifest.as_model(stored)))
    restored.recipe._step = manifest.position.step
    return restored


def restore_export(trained: TrainedRun, location: str | None, device: Device | None) -> RestoredModel:
    """From a model folder, by default the run's own."""
    folder = open_folder(location or trained.run.files.url(MODEL))
    restored = RestoredModel(trained, device, lambda name: read_table_file(folder.url(table_file(name))))
    if summary := trained.run.read_summary():
        restored.recipe._step = summary.best_step or summary.steps
    try:
        restored.recipe._load_weights(restored.model, partial(_read, folder))
    except RuntimeError as error:
        raise InputError(
            f"{folder.location} holds another model than {trained.run.location} builds: {error}"
        ) from None
    return restored


@contextmanager
def restoring(
    trained: TrainedRun, step: int | None, device: Device | None
) -> Iterator[tuple[RestoredModel, int | None]]:
    """With its step, if known. Tables are read on first use, and so the block is part of the reading."""
    run = trained.run
    if not run.checkpoints.committed() and run.files.exists(f"{MODEL}/{WEIGHTS_FILE}"):
        summary = run.read_summary()
        last = summary.best_step or summary.steps if summary and summary.state == "succeeded" else None
        if step in (None, last):
            yield restore_export(trained, None, device), last
            return
    with reading_checkpoint(run, trained.step_or_best(step)) as (manifest, stored):
        yield restore(trained, manifest, stored, device), manifest.position.step


def _read(folder: Folder, name: str) -> dict[str, torch.Tensor]:
    if (raw := folder.read(name)) is None:
        raise InputError(
            f"there is no {folder.url(name)}. "
            "Let the run finish, or give --model a folder from `paceline export`."
        )
    try:
        return safetensors.torch.load(raw)
    except safetensors.SafetensorError as error:
        raise InputError(f"{folder.url(name)} is damaged: {error}") from None
