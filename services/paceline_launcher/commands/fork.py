"""`paceline fork`: a new run that equals another up to a step, and then goes its own way."""

import math
from collections.abc import Sequence
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.scratch_folder import scratch_folder
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import JOB, RunFolder
from paceline.config.job import AnyJob, Job
from paceline.config.load import dump_job, load_any_job
from paceline.config.locations import file_of
from paceline.config.lr_schedule import STABLE_SHARE
from paceline.config.resolve import check_length, check_skipped, resolve, result_settings
from paceline.launch.rerun import PastRun, at_step, copy_run
from paceline.launch.service_commands import override
from paceline.storage.urls import anchor
from paceline_launcher.commands.run_local import run_job

_LENGTHS = ("steps", "epochs", "tokens")


def fork(run: str, /, *overrides: str, step: int, out: str) -> int:
    """
    Args:
        overrides: KEY=VALUE settings of the new run: the optimizer's, the length, or train.skip_batches.
        step: The last step that the two runs share. It needs no checkpoint.
        out: The new run's folder.
    """
    past, target = PastRun.open(run), RunFolder(anchor(out, Path()))
    if not 0 <= step <= len(past.lines):
        raise InputError(f"{run} has made {len(past.lines)} steps, so it has no step {step}")
    if target.files.names(""):
        raise InputError(f"{target.location} is not empty; choose another --out")
    job = _overridden(past, overrides, step)
    line = past.lines[step - 1] if step else {"batches": 0, "epoch": 0}
    check_skipped(past.job.train, job.train, line["batches"])
    check_length(job.train, step, line["epoch"])
    with at_step(past, step) as source:
        copy_run(past, source, source.choose_checkpoint(step) if step else None, target, job)
    echo(f"forked {run} after step {step}; `paceline run {target.files.url(JOB)}` resumes the new run")
    with scratch_folder() as scratch:  # The run folder may be at a URL.
        (scratch / JOB).write_bytes(target.files.read(JOB) or b"")
        return run_job(scratch / JOB, ())


def _overridden(past: PastRun, overrides: Sequence[str], step: int) -> AnyJob:
    with scratch_folder() as scratch:
        (scratch / JOB).write_text(dump_job(_with_open_ends(past.job, overrides)), encoding="utf-8")
        job = load_any_job(scratch / JOB, list(map(_with_code_anchored, overrides)))
    old, new = result_settings(past.job), result_settings(job)
    for key in sorted(key for key in {*old, *new} if old.get(key) != new.get(key)):
        section, _, first_step = key.rpartition(".")
        if section == "data.weights_from_step" and int(first_step) > step:
            continue
        if key.endswith(".name") or not key.startswith(("optimizer.", "arguments")):
            raise InputError(f"a fork cannot change {key}, since it goes on with the run's data and state")
    return resolve(_with_decay_start(job, past, step)) if isinstance(job, Job) else job


def _with_code_anchored(setting: str) -> str:
    """A file such as that of optimizer.schedule=rates.py:fall is found from the current folder."""
    key, _, value = setting.partition("=")
    value = value.strip("\"' ")
    return setting if file_of(value) == value else override(key.strip(), anchor(value, Path()))


def _with_open_ends(job: AnyJob, overrides: Sequence[str]) -> AnyJob:
    """A fork's length takes the place of its parent's. Under "wsd", the decay then follows it."""
    keys = {each.partition("=")[0].strip() for each in overrides}
    if not isinstance(job, Job) or not job.optimizer or keys.isdisjoint(f"train.{key}" for key in _LENGTHS):
        return job
    if job.optimizer.schedule != "wsd" and "optimizer.schedule" not in keys:
        return job
    optimizer = job.optimizer.model_copy(update=dict.fromkeys(("decay_steps", "decay_tokens", "decay_start")))
    return job.model_copy(
        update={"optimizer": optimizer, "train": job.train.model_copy(update=dict.fromkeys(_LENGTHS))}
    )


def _with_decay_start(job: Job, past: PastRun, step: int) -> Job:
    """A fork that is no longer than its parent is there to decay, and so begins to at once."""
    optimizer, before = job.optimizer, past.job.train
    if (
        not (optimizer and optimizer.schedule == "wsd" and optimizer.lacks_length)
        or optimizer.decay_start is not None
    ):
        return job
    if job.train.steps and job.train.steps <= step:
        return job
    is_longer = any((getattr(job.train, key) or 0) > (getattr(before, key) or math.inf) for key in _LENGTHS)
    if is_longer and not (job.train.steps and STABLE_SHARE * job.train.steps < step):
        return job
    return job.model_copy(update={"optimizer": optimizer.model_copy(update={"decay_start": step})})
