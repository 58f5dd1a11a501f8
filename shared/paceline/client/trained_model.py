"""`paceline.load_model`: a run's model in your own process."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from paceline.base.errors import InputError
from paceline.base.random_state import keeping_random_state
from paceline.config.train import Device
from paceline.model.prediction import Prediction, Predictor
from paceline.model.restored_model import RestoredModel, restore_export, restoring
from paceline.model.trained_run import as_trained, open_run_or_export


class TrainedModel:
    """What `load_model` returns."""

    def __init__(self, restored: RestoredModel, step: int | None) -> None:
        self.step = step
        self.model: torch.nn.Module = restored.model
        """In eval mode. Its embeddings read the run's tables."""
        self._restored, self._predictor = restored, Predictor(restored)
        restored.open(restored.read_rows, training=False)

    def predict(self, records: Sequence[Mapping[str, Any]]) -> list[Prediction]:
        """What `paceline predict` prints for these records, each a dict by column."""
        read = self._predictor.read(records) if len(records) else []
        with _leaving_torch_as_it_was():
            torch.set_num_threads(self._restored.job.train.threads or 1)
            return self._predictor.predict(read) if read else []


def load_model(
    location: str | os.PathLike[str], *, step: int | None = None, device: Device | None = None
) -> TrainedModel:
    """From a run folder, as of a kept checkpoint, or from a model folder that a run has exported."""
    run, exported = open_run_or_export(os.fspath(location))
    if exported and step is not None:
        raise InputError(f"{exported} is an export, and has only one step")
    with ExitStack() as copies, _leaving_torch_as_it_was():
        trained = copies.enter_context(as_trained(run))
        if exported:
            restored = restore_export(trained, exported, device)
            restored.load_tables()
        else:
            with restoring(trained, step, device) as (restored, _):
                restored.load_tables()
        weakref.finalize(loaded := TrainedModel(restored, restored.recipe._step), copies.pop_all().close)
    return loaded


@contextmanager
def _leaving_torch_as_it_was() -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        if not torch.are_deterministic_algorithms_enabled():
            restore.callback(torch.use_deterministic_algorithms, False)
        restore.enter_context(keeping_random_state())
        yield
