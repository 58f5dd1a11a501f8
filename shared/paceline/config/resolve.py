"""Freezes the defaults that would otherwise drift, and holds a resumed job to what it started as."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.job import AnyJob, Job, ScriptJob, TrainerJob
from paceline.config.locations import PINNED_CODE
from paceline.config.machine import cores
from paceline.config.optimizer import OptimizerConfig
from paceline.config.section import spell
from paceline.config.train import TrainConfig

START_ANEW = (
    "To go on from these weights in a new run, set `out` to a new folder and `train.init_from` to this one."
)


def resolve(job: Job, started_as: Job | None = None, default_optimizer: Json | None = None) -> Job:
    """The job with its defaults filled in. It is refused if its result would change.

    The recipe's `default_optimizer` is known once a trainer has described it.
    """
    if job.optimizer is None and default_optimizer is not None:
        job = job.model_copy(update={"optimizer": OptimizerConfig.parse(default_optimizer)})
    job = job.model_copy(update={"train": _with_device_defaults(job, started_as)})
    before = started_as or job
    threads = job.train.threads or before.train.threads or max(cores() // job.train.batches_per_step, 1)
    job = job.model_copy(update={"train": job.train.model_copy(update={"threads": threads})})
    if job.optimizer and job.optimizer.lacks_length:
        job = job.model_copy(
            update={"optimizer": job.optimizer.model_copy(update=(end := _decay_end(job, before)))}
        )
        if job.optimizer and (job.optimizer.decay_start or 0) >= (end.get("decay_steps") or math.inf):
            raise InputError(
                "optimizer.decay_start must come before the run ends; lower it, or raise train.steps"
            )
    if started_as:
        refuse_changes(
            started_as if job.optimizer else started_as.model_copy(update={"optimizer": None}), job
        )
    if job.train.steps and not (started_as and started_as.train.steps == job.train.steps):
        check_rate_lasts(job, job.train.steps, has_begun=started_as is not None)
    if job.optimizer and (job.train.tokens or 0) > (most := job.optimizer.useful_tokens or math.inf):
        raise InputError(
            f"the learning rate decays to 0 after {most:,} tokens (optimizer.decay_tokens), so later steps "
            f"would learn nothing. {_way_to_go_on(job) if started_as else 'Raise it, or set min_lr_ratio.'}"
        )
    return job


def _decay_end(job: Job, before: Job) -> Json:
    """With only `epochs` there is none yet, and the coordinator counts the steps."""
    if before.optimizer and (before.optimizer.decay_steps or before.optimizer.decay_tokens):
        return before.optimizer.model_dump(include={"decay_steps", "decay_tokens"})
    return {"decay_tokens": job.train.tokens} if job.train.tokens else {"decay_steps": job.train.steps}


def _way_to_go_on(job: Job) -> str:
    if job.optimizer and job.optimizer.schedule == "wsd":
        return "For a longer run, use `paceline fork` at a step before the decay, with the new length."
    return START_ANEW


def _with_device_defaults(job: Job, started_as: Job | None) -> TrainConfig:
    """On GPUs the mode is `allreduce`, and a step gives each of them equally many batches."""
    train, defaults = job.train, {}
    if started_as:
        defaults = started_as.train.model_dump(include={"mode", "batches_per_step"})
    elif job.local_gpus or (job.launch.trainer.gpus and train.device in ("auto", "cuda")):
        count = job.replicas.trainer or job.local_gpus or 1
        defaults = {"mode": "allreduce", "batches_per_step": -(-train.batches_per_step // count) * count}
    return train.model_copy(
        update={key: each for key, each in defaults.items() if key not in train.model_fields_set}
    )


def check_rate_lasts(job: Job, step: int, *, has_begun: bool) -> None:
    if job.optimizer and (last := job.optimizer.last_useful_step) and step > last:
        fix = (
            _way_to_go_on(job) if has_begun else "Raise optimizer.decay_steps, or set optimizer.min_lr_ratio."
        )
        raise InputError(
            f"the learning rate decays to 0 after step {last} (optimizer.decay_steps), so later steps would "
            f"learn nothing. {fix}"
        )


def result_settings(job: AnyJob) -> Json:
    """Every setting that can alter the weights at a given step, under its dotted key."""
    if isinstance(job, ScriptJob):
        train = {"batches_per_step": job.train.batches_per_step, "threads": job.train.threads}
        return flatten({"arguments": job.arguments, "seed": job.seed, "train": train})
    sections = {
        "data": job.data.result_settings(),
        "model": job.model.model_dump(mode="json"),
        "optimizer": job.optimizer.model_dump(mode="json", exclude_none=True) if job.optimizer else {},
        "tables": job.table_result_settings(),
        "train": job.train.result_settings(),
    }
    return flatten({"seed": job.seed, **sections})


def read_sources(job: TrainerJob | ScriptJob, names: Iterable[str]) -> dict[str, bytes | None]:
    """The job's rules and optimizer, and these files beside its recipe. One that is missing is None."""
    if isinstance(job, ScriptJob):
        paths = {name: job.code_folder / name for name in names}
    else:
        rules = (Path(rule.rpartition(":")[0]) for rule in job.code_beside_recipe.values())
        paths = {name: file.parent / name for name in names} if (file := job.model.recipe_file) else {}
        paths |= {path.name: path for path in rules}
    return {name: path.read_bytes() if path.is_file() else None for name, path in paths.items()}


def digest_sources(files: Mapping[str, bytes | None]) -> dict[str, str]:
    return {
        name: "missing" if data is None else hashlib.sha256(data).hexdigest() for name, data in files.items()
    }


def check_sources_unchanged(now: dict[str, str], started_as: dict[str, str]) -> None:
    """A new module can only be imported by one that has changed."""
    if changed := sorted(name for name in started_as if now.get(name, "missing") != started_as[name]):
        raise InputError(
            f"the recipe's {changed[0]} has changed since this run started. Restore it, as from the run's "
            f"{PINNED_CODE}/. {START_ANEW}"
        )


def check_skipped(before: TrainConfig, after: TrainConfig, batches: int) -> None:
    """For a run that has had so many batches."""
    if changed := sorted(each for each in {*before.skip_batches} ^ {*after.skip_batches} if each < batches):
        raise InputError(
            f"train.skip_batches: the run is past batch {changed[0]}, so that cannot change. It has skipped "
            f"{before.skip_batches}. To go back, use `paceline fork`."
        )


def check_length(train: TrainConfig, step: int, epoch: int) -> None:
    """For a run that has come this far."""
    if train.steps and train.steps < step:
        raise InputError(f"train.steps is {train.steps}, but the run is already at step {step}")
    if train.epochs and train.epochs <= epoch:
        raise InputError(f"train.epochs is {train.epochs}, but the run is already in epoch {epoch + 1}")


def refuse_changes(before: AnyJob, after: AnyJob, advice: str = START_ANEW) -> None:
    old, new = result_settings(before), result_settings(after)
    changes = [
        f"    {key}: {_show(old.get(key))} -> {_show(new.get(key))}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    if changes:
        heading = f"the run in {after.out} cannot resume, since these changes would alter its result:"
        raise InputError("\n".join([heading, *changes, f"Undo them. {advice}"]))


def _show(value: object) -> str:
    return "unset" if value is None else spell(value)


def flatten(settings: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
