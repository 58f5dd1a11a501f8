"""`paceline fork`: a new run that equals another up to a step, and then goes its own way."""

import math
from collections.abc import Sequence
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.scratch_folder import scratch_folder
from paceline.base.terminal import echo
from paceline.base.user_code import imported_beside, load_function
from paceline.checkpoint.run_folder import JOB, Pins, RunFolder
from paceline.config.job import AnyJob, Job
from paceline.config.load import dump_job, load_any_job
from paceline.config.locations import PINNED_CODE, file_of
from paceline.config.lr_schedule import STABLE_SHARE
from paceline.config.resolve import check_length, check_skipped, digest_sources, resolve, result_settings
from paceline.launch.rerun import PastRun, at_step, copy_run
from paceline.launch.service_commands import override
from paceline.storage.urls import anchor
from paceline_launcher.commands.run_local import run_job

_LENGTHS = ("steps", "epochs", "tokens")
_SCHEDULE = "optimizer.schedule"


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
    pins, code = _with_new_schedule(past, job) if _SCHEDULE in map(_key_of, overrides) else (past.pins, {})
    with at_step(past, step) as source:
        for name, data in code.items():
            target.files.write(f"{PINNED_CODE}/{name}", data)
        checkpoint = source.choose_checkpoint(step) if step else None
        copy_run(past._replace(pins=pins), source, checkpoint, target, job)
    echo(f"forked {run} after step {step}; `paceline run {target.files.url(JOB)}` resumes the new run")
    with scratch_folder() as scratch:  # The run folder may be at a URL.
        (scratch / JOB).write_bytes(target.files.read(JOB) or b"")
        return run_job(scratch / JOB, ())


def _overridden(past: PastRun, overrides: Sequence[str], step: int) -> AnyJob:
    with scratch_folder() as scratch:
        (scratch / JOB).write_text(dump_job(_with_open_ends(past.job, overrides)), encoding="utf-8")
        try:
            job = load_any_job(scratch / JOB, list(map(_with_code_anchored, overrides)))
        except InputError as error:
            raise InputError(str(error).replace(str(scratch / JOB), "the fork's job")) from None
    old, new = result_settings(past.job), result_settings(job)
    for key in sorted(key for key in {*old, *new} if old.get(key) != new.get(key)):
        section, _, first_step = key.rpartition(".")
        if section == "data.weights_from_step" and int(first_step) > step:
            continue
        if key.endswith(".name") or not key.startswith(("optimizer.", "arguments")):
            raise InputError(f"a fork cannot change {key}, since it goes on with the run's data and state")
    return resolve(_with_decay_start(job, past, step)) if isinstance(job, Job) else job


def _with_new_schedule(past: PastRun, job: AnyJob) -> tuple[Pins, dict[str, bytes]]:
    """The pins with the file of the fork's schedule in the place of its parent's, and that file."""
    assert isinstance(past.job, Job) and isinstance(job, Job)
    before, others = past.job.code_beside_recipe.get(_SCHEDULE), job.code_beside_recipe
    schedule, model = others.pop(_SCHEDULE, None), past.pins.model
    sources, recipe = dict(model.identity.sources), job.model.recipe_file
    in_use = {Path(file_of(each)).name for each in others.values()}
    in_use |= set(imported_beside(recipe) if recipe else ())
    if before and (name := Path(file_of(before)).name) not in in_use:
        sources.pop(name, None)
    code = {}
    if schedule:
        load_function(schedule, _SCHEDULE)
        file = Path(file_of(schedule))
        code[file.name] = file.read_bytes()
    for name, digest in digest_sources(code).items():
        if sources.setdefault(name, digest) != digest:
            raise InputError(f"{_SCHEDULE}: the run has another {name}; put the schedule into a new file")
    identity = model.identity.model_copy(update={"sources": sources})
    return past.pins.model_copy(update={"model": model.model_copy(update={"identity": identity})}), code


def _key_of(setting: str) -> str:
    return setting.partition("=")[0].strip()


def _with_code_anchored(setting: str) -> str:
    """A file such as that of optimizer.schedule=rates.py:fall is found from the current folder."""
    key, _, value = setting.partition("=")
    value = value.strip("\"' ")
    return setting if file_of(value) == value else override(key.strip(), anchor(value, Path()))


def _with_open_ends(job: AnyJob, overrides: Sequence[str]) -> AnyJob:
    """A fork's length takes the place of its parent's. Under "wsd", the decay then follows it."""
    keys = set(map(_key_of, overrides))
    if not isinstance(job, Job) or not job.optimizer or keys.isdisjoint(f"train.{key}" for key in _LENGTHS):
        return job
    if job.optimizer.schedule != "wsd" and _SCHEDULE not in keys:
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
