"""`paceline eval`: a checkpoint's figures on a split or a file.

A split gets the batches, seeds and threads that the job gave it, and so the very figures of the run.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.checkpoint.run_folder import Pins
from paceline.config.data import DataConfig, Split
from paceline.config.data_source import HELD_OUT
from paceline.config.job import Job
from paceline.config.train import Device
from paceline.data.formats.base import RULES
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import check_unchanged, class_labels, list_files
from paceline.data.listing.reading_rules import rules_of
from paceline.data.order.plan_selection import make_plan
from paceline.data.pipeline import run_inline
from paceline.data.splits.held_out_parts import parts_of
from paceline.model.determinism import batch_seed
from paceline.model.metrics import Combined, combine_sources, spell_figure
from paceline.model.restored_model import RestoredModel, restoring
from paceline.model.trained_run import TrainedRun
from paceline.wire.messages.training import Figures


class EvaluationData(NamedTuple):
    """What to evaluate on."""

    name: str
    data: DataConfig
    listing: Json
    most_batches: int | None


def print_figures(
    trained: TrainedRun,
    datasets: list[EvaluationData],
    step: int | None,
    device: Device | None,
    *,
    as_json: bool,
) -> None:
    with restoring(trained, step, device) as (restored, step):
        results = {dataset.name: _score(restored, dataset) for dataset in datasets}
    if as_json:
        echo(json.dumps({"step": step, **results}))
        return
    for name, figures in results.items():
        shown = ", ".join(f"{key} {spell_figure(value)}" for key, value in figures.items())
        echo(f"{'the exported model' if step is None else f'step {step}'}, {name}: {shown}")


def choose_subjects(
    trained: TrainedRun, file: str | None, split: Split | None, batches: int | None
) -> list[EvaluationData]:
    run, job, pins = trained
    if file and split:
        raise InputError("give a file or --split, not both")
    if file:
        return [_file_data(job.data, pins, file, batches)]
    splits = list(filter(job.data.has_split, [split] if split else HELD_OUT))
    if not splits:
        raise InputError(
            f"{run.location} has no {split or 'validation or test'} data. "
            f"Name a file, as in `paceline eval {run.location} FILE`, or give --split train."
        )
    return [_split_data(job, pins, each, batches or job.train.validation_batches) for each in splits]


def _split_data(job: Job, pins: Pins, split: Split, batches: int | None) -> EvaluationData:
    check_unchanged(listing := pins.listings[split], job.data)
    if rules_of(listing) < RULES and any(source.has_responses for source in job.data.sources(split)):
        listing = list_files(job.data, split)  # It lacks the columns beside the messages.
    return EvaluationData(split, job.data, listing, batches)


def _file_data(data: DataConfig, pins: Pins, file: str, batches: int | None) -> EvaluationData:
    """It is read as a test split is, with the classes and columns of the training data."""
    named = DataConfig.parse({"path": file}).anchored(Path.cwd()).path
    data = data.model_copy(update={"test": named, "max_samples": None})
    if data.kind == "text" and data.label is not None:
        data = data.model_copy(update={"classes": list(pins.model.classes) or data.classes})
    elif len(labels := class_labels(pins.listings["train"])) > 1 and not data.classes:
        # The training folders may have changed or gone.
        own = data.model_copy(
            update={"path": named, "mix": None, "validation": None, "balance_classes": False}
        )
        if extra := sorted(class_labels(list_files(own, "train")).keys() - labels.keys()):
            raise InputError(f"{file} has the class {extra[0]!r}, which the training data lacked")
        data = data.model_copy(update={"classes": sorted(labels, key=labels.__getitem__)})
    return EvaluationData("file", data, list_files(data, "test"), batches)


def _score(restored: RestoredModel, dataset: EvaluationData) -> Combined:
    numbers = count()
    figures = {
        part.source: list(_figures(restored, dataset, part.of(dataset.listing), numbers))
        for part in parts_of(dataset.listing)
    }
    if not (combined := combine_sources(figures, f"the {dataset.name} data")):
        raise InputError(f"{dataset.name}: no batch has a target")
    return combined


def _figures(
    restored: RestoredModel, dataset: EvaluationData, listing: Json, numbers: Iterator[int]
) -> Iterator[Figures]:
    data, seed, kind = dataset.data, restored.job.seed, kind_of(dataset.data)
    with closing(run_inline(data, seed, listing, make_plan(data, listing, epochs=1))) as batches:
        for (_, rows), number in zip(islice(batches, dataset.most_batches), numbers, strict=False):
            parts = [kind.collate(part) for part in rows.in_parts(restored.job.train.micro_batch_size)]
            with restored.computing(batch_seed(seed, "validate", number)):
                figures = [restored.evaluate(each.batch) for each in restored.micro_batches(parts)]
            yield from figures
        if next(batches, None):
            echo(
                f"{dataset.name}: only the first {dataset.most_batches} batches; see --batches",
                file=sys.stderr,
            )
