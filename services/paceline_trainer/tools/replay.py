"""Computes one step's batches in this process, from the checkpoint before that step."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.reading import reading_checkpoint
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.checkpoint.stream_step_boundaries import recorded_cuts
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import check_unchanged
from paceline.data.order.plan_selection import make_plan
from paceline.data.provenance import traced_batches
from paceline.model.metrics import finite_or_none
from paceline.model.replica import Replica
from paceline.model.sparse_tables import ReadRows
from paceline.model.trained_run import TrainedRun
from paceline.model.warm_start import warm_start
from paceline.tables.sparse.export_file import read_table_file
from paceline.tables.sparse.keys import Floats, Keys
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Position
from paceline.wire.messages.training import Task
from paceline_trainer.gradient_norm import gradient_norm


def replay_step(trained: TrainedRun, saved: RunFolder, step: int) -> list[Json]:
    """`saved` has that checkpoint."""
    job, model = trained.job, trained.pins.model
    if step > 1:
        with reading_checkpoint(saved, step - 1) as (manifest, stored):
            batches = list(_compute(trained, manifest.position, stored))
    else:
        start = warm_start(job, None, model.tensors, model.tables) if job.train.init_from else None
        batches = list(_compute(trained, Position(), start))
    if not batches:
        raise InputError(f"the data ends before step {step}")
    return batches


def _compute(trained: TrainedRun, position: Position, stored: Stored | None) -> Iterator[Json]:
    run, job, pins = trained
    check_unchanged(listing := pins.listings["train"], job.data)
    replica, train, collate = Replica(job, classes=pins.model.classes), job.train, kind_of(job.data).collate
    replica.prepare(train.model_copy(update={"parallel": "ddp"}))
    if stored:
        replica.tensor_state().restore(CheckpointReader(stored))
    buffers = {name: each.clone() for name, each in replica.model.named_buffers()}
    read, skipped = (
        _reader_of_tables(trained, stored),
        {*train.skip_batches, *run.read_checks().skipped_batches},
    )
    plan = make_plan(
        job.data,
        listing,
        position.cursor,
        epochs=train.epochs,
        batches_per_step=train.batches_per_step,
        cuts=recorded_cuts(run.files, position.step) if job.data.is_endless else (),
    )
    batches = traced_batches(job.data, job.seed, listing, plan, range(train.batches_per_step))
    for number, (rows, records) in enumerate(batches, position.batches):
        replica.model.zero_grad()
        for name, buffer in buffers.items():
            replica.model.get_buffer(name).detach().copy_(buffer)
        replica.begin(Task(kind="train", step=position.step, index=0, number=number), 0, read)
        figures = replica.learn(list(map(collate, rows.in_parts(train.micro_batch_size))))
        dense = [each.grad.to_dense() for each in replica.model.parameters() if each.grad is not None]
        norm = gradient_norm(dense, replica.recipe.tables.gradients())
        yield {
            "number": number,
            "weight": 0 if number in skipped else figures.weight,
            **finite_or_none(figures.values | {"gradient_norm": norm}),
            "records": records,
        }


def _reader_of_tables(trained: TrainedRun, stored: Stored | None) -> ReadRows:
    """As shards read them in training, where a key that has no row yet has its first values."""
    specs = {each.name: each for each in trained.pins.model.tables}

    @cache
    def load(name: str) -> Any:
        from paceline.tables.sparse import saving, table, update_rule  # They need numba.

        loaded = table.SparseTable(name, specs[name].config, rules=update_rule.Rules(trained.job.rule_files))
        if stored and name in stored.accessors:
            saving.restore(loaded, CheckpointReader(stored), stored.accessors[name])
        elif file := stored.table_files[name] if stored else specs[name].config.init_from:
            loaded.assign(*read_table_file(file))
        return loaded

    def read(name: str, keys: Keys, training: bool, out: Floats) -> None:
        load(name).pull(keys, "initial" if training else "zeros", out)

    return read
