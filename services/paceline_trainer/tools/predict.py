"""`paceline predict`: runs an exported model over a file, in this process alone."""

import sys
from collections.abc import Iterator

import numpy as np
import torch

from paceline.base.errors import PacelineError
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.client.loader.loader import Loader
from paceline.config.data import DataConfig
from paceline.config.train import Device
from paceline.model.recipe import Batch
from paceline_trainer.tools.restored_model import restore_export
from paceline_trainer.tools.trained_run import TrainedRun

_ONLY_FOR_TRAINING = {
    *("validation", "test", "preset", "dataset", "subset", "revision", "split", "validation_split"),
    *("test_split", "mix", "max_samples", "min_length", "drop_last", "label", "positive", "negative"),
    *("mix_by", "weights_from_step", "classes"),
}


def print_predictions(trained: TrainedRun, file: str, exported: str | None, device: Device | None) -> None:
    job, restored = trained.job, restore_export(trained, exported, device)
    with restored.computing(job.seed):
        for batch in _every_record_in_order(job.data, file):
            values = restored.recipe.predict(restored.model, restored.placement.move(batch))
            if isinstance(values, torch.Tensor):
                np.savetxt(sys.stdout, values.reshape(len(values), -1).cpu().double().numpy(), "%.9g", ",")
            else:
                echo("\n".join(" ".join(str(text).splitlines()) for text in values))


def _every_record_in_order(data: DataConfig, file: str) -> Iterator[Batch]:
    """A bad record stops it, since skipping one would shift every later line."""
    settings = data.model_dump(exclude_defaults=True, exclude=_ONLY_FOR_TRAINING)
    settings.update(path=file, shuffle=False, on_bad_record="stop")
    if data.kind == "image":
        settings.update(augment=False, balance_classes=False, labels=False)
    if data.kind == "text" and data.has_text_fields:
        settings.update(extra_columns=data.extra_columns or {}, min_length=0)
    if data.columns and data.label in data.columns:  # The file has no header to say if the label is there.
        unlabelled = settings | {"columns": [name for name in data.columns if name != data.label]}
        settings = unlabelled if not _fits(settings) and _fits(unlabelled) else settings
    with Loader(**settings) as loader:
        yield from loader


def _fits(settings: Json) -> bool:
    try:
        with Loader(**settings, max_samples=1) as loader:
            return bool(loader.get_batch())
    except PacelineError:
        return False
