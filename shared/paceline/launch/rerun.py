"""Makes a run's steps again, as a job of its own in a scratch folder, from a copy of a checkpoint."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from paceline.base.errors import InputError, JobError
from paceline.base.scratch_folder import scratch_folder
from paceline.base.terminal import echo
from paceline.base.url_secrets import conceal_all
from paceline.base.values import Json
from paceline.checkpoint.checks_record import Parent
from paceline.checkpoint.run_folder import JOB, KNOWN_BATCH, METRICS, PARENT, Pins, RunFolder, open_run
from paceline.checkpoint.store import FROZEN, CheckpointId
from paceline.checkpoint.stream_step_boundaries import CUTS, ParentCuts, recorded_cuts
from paceline.config.job import AnyJob, Job, ScriptJob, parse_any_job
from paceline.config.load import load_any_job
from paceline.config.locations import PINNED_CODE, PINNED_TOKENIZER, copy_of, with_locations
from paceline.config.resolve import digest_sources, read_sources
from paceline.config.watch_section import WatchConfig
from paceline.data.text.vocabulary import FILES
from paceline.launch.supervision.subcommand import run_subcommand
from paceline.service.resume import follow_moves
from paceline.storage.urls import anchor

_BEST_STEP_KEYS = {"keep_best", "best_is", "patience"}
"""A rerun validates too little for these."""


class PastRun(NamedTuple):
    folder: RunFolder
    job: AnyJob
    pins: Pins
    lines: list[Json]
    """Of its metrics, from step 1 on."""

    @classmethod
    def open(cls, location: str, urls: Sequence[str] = ()) -> "PastRun":
        """`urls` supply the secrets that its folder does not keep."""
        if other := next((each for each in urls if conceal_all(each) == each), None):
            raise InputError(f"{other!r} is no URL with a secret; a run is made again with its own settings")
        folder = open_run(location)
        if not ((pins := folder.read_pins()) and (job := folder.read_any_job(pins))):
            raise InputError(f"the training of {location} has not begun")
        if isinstance(job, Job):
            pins = follow_moves(job, pins, job := folder.require_job())[1]
        elif local := folder.files.local_path(JOB):
            job = load_any_job(local)
        lines = [orjson.loads(line) for line in folder.files.lines(METRICS) if line.endswith(b"\n")]
        return cls(folder, job, pins, lines)

    def compared_in(self, line: Json) -> list[str]:
        """A script may log anything, such as the time, so only its losses count."""
        names = [each for each in line if not each.startswith(("seconds", "validation_", "test_"))]
        is_script = isinstance(self.job, ScriptJob)
        return [each for each in names if "loss" in each and line[each] is not None] if is_script else names

    def checkpoint_before(self, step: int) -> CheckpointId | None:
        """The newest that is not past this step. With none, the run starts from its seed."""
        if (parent := self.folder.read_parent()) and step < parent.step:
            raise InputError(f"the steps up to {parent.step} are those of {parent.run}; name that run")
        return next((each for each in self.folder.checkpoints.committed() if each.step <= step), None)


@contextmanager
def at_step(run: PastRun, step: int) -> Iterator[RunFolder]:
    """A run folder that has the checkpoint of this step, unless that is step 0."""
    start = run.checkpoint_before(step)
    if (start.step if start else 0) == step:
        yield run.folder
    else:
        with rerun_steps(run, start, step) as folder:
            if difference := first_difference(run, folder, range(start.step + 1 if start else 1, step + 1)):
                raise JobError(f"{run.folder.location} does not repeat here: {difference}")
            yield folder


def first_difference(run: PastRun, again: RunFolder, steps: range) -> str | None:
    lines = PastRun.open(again.location).lines
    for step in steps:
        then, now = run.lines[step - 1], lines[step - 1] if step <= len(lines) else {}
        for name in (each for each in run.compared_in(then) if then[each] != now.get(each)):
            return f"step {step} differs: {name} was {then[name]}, and is {now.get(name)}"
    return None


@contextmanager
def rerun_steps(run: PastRun, start: CheckpointId | None, step: int) -> Iterator[RunFolder]:
    if not run.job.train.promises_same_bits:
        raise InputError(
            f"the steps of {run.folder.location} cannot be made again, "
            "since its mode or train.deterministic gives up the same bits"
        )
    echo(f"making steps {start.step + 1 if start else 1} to {step} again", file=sys.stderr, flush=True)
    with scratch_folder() as scratch:
        train = run.job.train.model_copy(
            update=dict.fromkeys(_BEST_STEP_KEYS & run.job.train.model_fields_set)
        )
        job = run.job.model_copy(update={"train": train, "watch": WatchConfig()})
        copy_run(run, run.folder, start, target := RunFolder(str(scratch / "run")), job)
        settings = []
        if isinstance(run.job, ScriptJob):
            settings += [f"rerun_until={step}", "replicas.trainer=1"]
        else:
            trainers = run.job.replicas.trainer if run.job.train.shards_the_model else 0
            most = run.job.model_copy(update={"replicas": type(run.job.replicas)()}).replica_counts()[
                "trainer"
            ]
            settings += [
                f"train.steps={step}",
                "train.validation_batches=1",
                f"replicas.trainer={trainers or most}",
            ]
        run_subcommand("launcher", "run", "--", scratch / "run" / JOB, *settings)
        yield target


def copy_run(
    run: PastRun, source: RunFolder, checkpoint: CheckpointId | None, target: RunFolder, job: AnyJob
) -> None:
    """Leave in `target` a stopped run of `job`, with `run`'s past up to a checkpoint of `source`."""
    step, sources = checkpoint.step if checkpoint else 0, run.pins.model.identity.sources
    tokenizer = (f"{PINNED_TOKENIZER}/{name}" for name in FILES)
    target.files.write(target.generations.file(1), b"")
    target.files.write(PARENT, Parent(run=anchor(run.folder.location, Path()), step=step).dump())
    for name in (KNOWN_BATCH, *tokenizer, *(f"{PINNED_CODE}/{name}" for name in sources)):
        if run.folder.files.exists(name) and not target.files.exists(name):
            _copy(run.folder, name, target, name)
    target.files.write(METRICS, b"".join(orjson.dumps(each) + b"\n" for each in run.lines[:step]))
    if isinstance(job, Job) and job.data.is_endless:
        target.files.write(CUTS, ParentCuts(records=tuple(recorded_cuts(run.folder.files, step))).dump())
    checks, batches = run.folder.read_checks(), run.lines[step - 1]["batches"] if step else 0
    skipped = tuple(each for each in checks.skipped_batches if each < batches)
    target.write_checks(checks.model_copy(update={"disagreements": (), "skipped_batches": skipped}))
    if checkpoint:
        manifest, first = source.checkpoints.open(checkpoint)[0], CheckpointId(step, 1)
        for file in manifest.files:
            old, new = (FROZEN, FROZEN) if file.is_frozen else (checkpoint.name, first.name)
            _copy(source, f"{old}/{file.name}", target, f"{new}/{file.name}")
        target.checkpoints.commit(first, manifest)
    target.pin(_with_its_own_code(job, sources, target).model_copy(update={"out": target.location}), run.pins)


def _with_its_own_code(job: AnyJob, sources: dict[str, str], folder: RunFolder) -> AnyJob:
    """The user's files serve while they are unchanged, and after that the run's copies."""
    if digest_sources(read_sources(job, sources)).items() >= sources.items():
        return job

    values = job.model_dump(exclude_none=True)

    def use_copy(key: str, location: str) -> str:
        copy = copy_of(key, location, values.get("module"))
        return f"{folder.location}/{copy}" if copy and copy.startswith(PINNED_CODE) else location

    return parse_any_job(with_locations(values, use_copy))


def _copy(source: RunFolder, name: str, target: RunFolder, new_name: str) -> None:
    """No file of a checkpoint is ever changed, so on one disk a link will do."""
    old, new = source.files.local_path(name), target.files.local_path(new_name)
    with suppress(OSError):
        if old and new and name.endswith(".bin"):
            new.parent.mkdir(parents=True, exist_ok=True)
            return os.link(old, new)
    with target.files.writer(new_name) as file:
        file.writelines(source.files.blocks(name))
    return None
