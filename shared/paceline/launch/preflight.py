"""Finds what is wrong with a job before any service starts, and before its run folder is touched.

The recipe needs torch, so a process of the trainer checks it: in `check_model`, or else as the job starts.
"""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from paceline.base.blocking import run_in_own_loop
from paceline.base.errors import InputError
from paceline.base.tasks import at_most
from paceline.bus.access import Access
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import JOB, Pins, RunFolder
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.checkpoint.start_refusals import already_running, finished_already
from paceline.config.data_table import MOST_FIELDS, field_columns
from paceline.config.job import AnyJob, Job, ScriptJob
from paceline.config.load import dump_job, load_any_job
from paceline.config.machine import check_device
from paceline.config.resolve import (
    check_length,
    check_rate_lasts,
    check_skipped,
    check_sources_unchanged,
    digest_sources,
    read_sources,
    resolve,
)
from paceline.data.formats.libsvm import count_fields
from paceline.data.kinds import kind_of
from paceline.data.listing.file_scan import scan_files
from paceline.data.preflight import check_data
from paceline.launch.backends.calls import as_input_error
from paceline.launch.nodes.join_info import REDIS_URL
from paceline.launch.scheduling.scheduled_run import refuse_if_submitted
from paceline.launch.supervision.subcommand import run_subcommand
from paceline.model.pretrained.options import OPTIONS_BY_RECIPE
from paceline.model.row_checks import check_rows_for
from paceline.model.warm_start import find_start
from paceline.service.resume import resume
from paceline.service.script_identity import check_script
from paceline.tables.sparse.export_file import read_table_file
from paceline.tables.sparse.update_rule import Rules

_REDIS_SECONDS = 5


def load_checked_job(path: str | Path, overrides: Sequence[str]) -> tuple[AnyJob, RunFolder]:
    job = load_any_job(path, overrides)
    with as_input_error(job.out):
        refuse_if_submitted(folder := RunFolder(job.out))
        return check_job(job, folder), folder


def check_job(job: AnyJob, folder: RunFolder) -> AnyJob:
    """Returns the job, resolved. A run with no results has nothing to resume, and takes any settings."""
    check_device(job.train.device)
    folder.check_usable()
    if holder := live_launch(folder) or folder.live_generation():
        raise already_running(folder, holder)
    if isinstance(job, ScriptJob):
        if not Path(job.script).is_file():
            raise InputError(f"script: there is no file {job.script}")
        check_script(job, folder)
        return job
    pins = folder.read_pins() if folder.has_results() else None
    if not pins and folder.checkpoints.committed():
        raise InputError(
            f"{folder.location} has checkpoints but no pins.json; restore it, or use a new `out`"
        )
    if goes_on := not finished_already(job, folder):
        folder.check_can_go_on()
    job = _with_fields(job, folder.read_job(pins) if pins else None)
    job, pins = resume(job, folder, pins) if pins else (resolve(job), None)
    if job.model.recipe_file and not job.model.recipe_file.is_file():
        raise InputError(f"model.recipe: there is no file {job.model.recipe_file}")
    Rules(job.rule_files)
    if pins:
        sources = pins.model.identity.sources
        check_sources_unchanged(digest_sources(read_sources(job, sources)), sources)
        _check_position(job, folder, pins)
    elif job.train.init_from:
        find_start(job.train.init_from)
    for file in () if pins else filter(None, (each.get("init_from") for each in job.tables.values())):
        read_table_file(file)
    if options := OPTIONS_BY_RECIPE.get(job.model.recipe):
        options.of(job.model.options).check_data(job.data)
    check_rows = partial(check_rows_for, job.model.recipe, job.data)
    check_data(job.data, job.seed, pins.listings if pins else None, check_rows, goes_on=goes_on)
    return job


def check_model(job: AnyJob) -> str:
    """Build the model and the optimizer. Returns a line that describes the model."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, JOB).write_text(dump_job(job), encoding="utf-8")
        return run_subcommand("trainer", "check", Path(scratch, JOB))


def check_redis() -> None:
    """For a job on this machine, which uses the user's own server if one is named."""
    if os.environ.get(REDIS_URL):
        run_in_own_loop(_ping(Access.from_environment()))


def _with_fields(job: Job, started_as: Job | None) -> Job:
    """`ctr` keeps the fields of libsvm and libffm rows apart, where it can tell them."""
    data = job.data
    if (job.model.recipe, data.file_type, data.fields, data.multi_valued) != (
        "ctr",
        "libsvm",
        None,
        ["features"],
    ):
        return job
    if started_as or data.is_endless or data.mix:
        count = started_as and started_as.data.fields
    else:
        query = kind_of(data).query(data.sources("train")[0])
        count = count_fields(next(scan_files(query, "train")), query)
    if not count or count > MOST_FIELDS:
        return job
    apart = data.model_copy(update={"fields": count, "multi_valued": field_columns(count)})
    return job.model_copy(update={"data": apart})


def _check_position(job: Job, folder: RunFolder, pins: Pins) -> None:
    with suppress(DamagedCheckpoint):  # The coordinator names it, and checks the one before.
        for checkpoint in folder.checkpoints.committed()[:1]:
            position = folder.checkpoints.open(checkpoint)[0].position
            check_length(job.train, position.step, position.epoch)
            if before := folder.read_job(pins):
                check_skipped(before.train, job.train, position.batches)
            if before and before.train.epochs != job.train.epochs:
                check_rate_lasts(job, checkpoint.step + 1, has_begun=True)


async def _ping(access: Access) -> None:
    async with access.bus() as bus, at_most(_REDIS_SECONDS):
        await bus.connection.run(("PING",))
        return
    raise InputError(
        f"Redis at {bus.connection.address} does not answer. "
        f"Start it, or unset {REDIS_URL} to get a private one."
    )
