"""`paceline run` on this machine: from a job file to processes, and back to an exit status."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paceline.base.address import Address
from paceline.base.digest import digest
from paceline.base.errors import PacelineError, error_for
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import MODEL, RunFolder, Summary
from paceline.checkpoint.start_refusals import FINISHED, finished_already
from paceline.config.job import Job
from paceline.launch.nodes.job_bundle import JobBundle
from paceline.launch.nodes.join_info import REDIS_URL, SECRET, JoinInfo, port_for
from paceline.launch.nodes.secret import forget_secret, secret_file, secret_for
from paceline.model.metrics import spell_figure
from paceline.service.resume import follow_moves
from paceline.wire.messages.shards import Position
from paceline_launcher.display import duration
from paceline_launcher.nodes.head_startup import JoinSettings, run_head

_RECORDS_SHOWN = 8


def run_job(path: str | Path, overrides: Sequence[str], listen: str | None = None) -> int:
    from paceline.launch import preflight  # It loads the data's libraries, which submitting may not need.

    job, folder = preflight.load_checked_job(path, overrides)
    preflight.check_redis()
    if summary := finished_already(job, folder):
        if isinstance(job, Job):
            _note_moves(job, folder)
        echo(FINISHED)
        return report_ending(summary, folder, None)
    join = None
    if listen:
        info, host = join_info_for(job.out, listen), Address.parse(listen).host
        join = JoinSettings(info, host, JobBundle.of(job), secret_for(info.job_id), join_instructions(info))
    summary, signal = run_head(job, folder, join)
    if join and summary.state == "succeeded":
        forget_secret(join.info.job_id)
    if summary.bad_batch is not None and isinstance(job, Job):
        error = f"{summary.error}{_records_of(summary.bad_batch, job, folder)}"
        summary = summary.model_copy(update={"error": error})
    return report_ending(summary, folder, signal)


def join_info_for(out: str, listen: str) -> JoinInfo:
    """The same at every launch, so that those who have joined find the next one."""
    job_id, address = f"run-{digest(out)[:12]}", Address.parse(listen)
    return JoinInfo(Address(address.host, address.port or port_for(job_id)).advertised(None), job_id)


def join_instructions(info: JoinInfo) -> str:
    names = f"{SECRET} and {REDIS_URL}" if os.environ.get(REDIS_URL) else SECRET
    secret = "as here" if os.environ.get(SECRET) else f"(the secret is in {secret_file(info.job_id)})"
    return f"to add a machine, set {names} there {secret}, and run:\n    paceline join {info}"


def report_ending(summary: Summary, folder: RunFolder, signal: int | None) -> int:
    if summary.state == "failed":
        raise error_for(summary.exit_status, summary.error or "the job failed")
    if summary.bottleneck:
        echo(summary.bottleneck)
    if summary.state == "stopped":
        echo(f"stopped at step {summary.steps}; run the same command to resume")
        return 128 + signal if signal else 0
    figures = {
        **({} if summary.loss is None else {"loss": summary.loss}),
        **{f"validation {name}": value for name, value in (summary.validation or {}).items()},
        **{f"test {name}": value for name, value in (summary.test or {}).items()},
    }
    shown = "".join(f", {name} {spell_figure(value)}" for name, value in figures.items())
    echo(f"finished {summary.steps} steps in {duration(summary.seconds)}{shown}")
    if summary.best_step:
        echo(f"the model and its validation and test figures are those of step {summary.best_step}, the best")
    if summary.disagreements or summary.skipped_batches:
        counts = (
            f"{len(summary.disagreements)} trainers left out, {len(summary.skipped_batches)} batches skipped"
        )
        echo(f"{counts}; summary.json names them")
    if summary.skipped_records:
        echo(f"bad records skipped: {summary.skipped_records:,}; summary.json names the first")
    echo(f"model: {folder.files.url(MODEL)}\nweights sha256: {summary.weights_sha256}")
    return 0


def _records_of(batch: int, job: Job, folder: RunFolder) -> str:
    """For the message of a job that has failed at this batch, which is shown even if they cannot be."""
    from paceline.data.order.plan_selection import make_plan
    from paceline.data.provenance import describe_record, traced_batches

    with suppress(PacelineError, OSError):
        saved = [folder.checkpoints.open(each)[0].position for each in folder.checkpoints.committed()[:1]]
        position, pins = next(iter(saved), Position()), folder.read_pins()
        if pins and not job.train.applies_each_batch and (place := batch - position.batches) >= 0:
            listing = pins.listings["train"]
            plan = make_plan(job.data, listing, position.cursor, batches_per_step=job.train.batches_per_step)
            for _, records in traced_batches(job.data, job.seed, listing, plan, range(place, place + 1)):
                more = [f"and {len(records) - _RECORDS_SHOWN} more"] * (len(records) > _RECORDS_SHOWN)
                shown = [*map(describe_record, records[:_RECORDS_SHOWN]), *more]
                return "\n    ".join([f"\nBatch {batch} has these records:", *shown])
    return ""


def _note_moves(job: Job, folder: RunFolder) -> None:
    """So that `eval` finds the data of a finished run where this job has found it."""
    if (pins := folder.read_pins()) and (before := folder.read_job(pins)):
        moved, pins = follow_moves(before, pins, job)
        if (moved := moved.model_copy(update={"out": job.out})) != before:
            with suppress(OSError):  # It may be read-only.
                folder.pin(moved, pins)
