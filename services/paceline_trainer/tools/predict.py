"""`paceline predict`: runs an exported model over a file, in this process alone."""

import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from paceline.base.errors import PacelineError
from paceline.base.scratch_folder import scratch_folder
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.config.job import Job
from paceline.config.train import Device
from paceline.data.listing.list_files import list_files
from paceline.data.order.plan_selection import make_plan
from paceline.data.pipeline import first_batch, run_inline
from paceline.model.prediction import Prediction, Predictor, unlabelled_settings
from paceline.model.restored_model import restore_export, restoring
from paceline.model.trained_run import TrainedRun


def print_predictions(trained: TrainedRun, file: str, exported: str | None, device: Device | None) -> None:
    """A bad record stops it, since skipping one would shift every later line."""
    with ExitStack() as stack:
        if trained.job.data.is_endless and not exported:
            restored, _ = stack.enter_context(restoring(trained, None, device))
        else:
            restored = restore_export(trained, exported, device)
        predictor, file = Predictor(restored), _save_input(stack, trained.job.data) if file == "-" else file
        data = _settings_for(trained.job, file)
        listing = list_files(data, "train")
        for _, rows in stack.enter_context(
            closing(run_inline(data, 0, listing, make_plan(data, listing, epochs=1)))
        ):
            echo("\n".join(map(_spell, predictor.for_rows(rows))))


def _save_input(stack: ExitStack, data: DataConfig) -> str:
    """Under a name that says its format: JSON or CSV by its first byte, unless the job names one."""
    head = sys.stdin.buffer.read(64)
    is_json = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"["))
    suffix = ".jsonl" if is_json else ".txt" if data.file_type else ".csv"
    with (path := stack.enter_context(scratch_folder()) / f"input{suffix}").open("wb") as target:
        target.write(head)
        shutil.copyfileobj(sys.stdin.buffer, target)
    return str(path)


def _settings_for(job: Job, file: str) -> DataConfig:
    data, settings = job.data, unlabelled_settings(job, file)
    if data.columns and data.label in data.columns:  # The file has no header to say if the label is there.
        unlabelled = settings | {
            "columns": [name for name in data.columns if name not in data.target_columns]
        }
        settings = unlabelled if not _fits(settings) and _fits(unlabelled) else settings
    return _parsed(settings)


def _parsed(settings: Json) -> DataConfig:
    return DataConfig.parse(settings).anchored(Path.cwd())


def _fits(settings: Json) -> bool:
    try:
        data = _parsed(settings | {"max_samples": 1})
        return bool(len(first_batch(data, 0, list_files(data, "train"))[1]))
    except PacelineError:
        return False


def _spell(prediction: Prediction) -> str:
    if isinstance(prediction, str):
        return " ".join(prediction.splitlines())
    return ",".join(f"{each:.9g}" for each in (prediction if isinstance(prediction, list) else [prediction]))
