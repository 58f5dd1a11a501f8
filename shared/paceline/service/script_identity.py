"""Pins a script's run to its code, its arguments and its data, and holds every worker and launch to them."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.user_code import imported_beside
from paceline.base.values import Json
from paceline.checkpoint.run_folder import Pins, RunFolder
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.config.job import ScriptJob
from paceline.config.locations import PINNED_CODE
from paceline.config.machine import DEFAULT_THREADS, cores
from paceline.config.resolve import check_skipped, digest_sources, read_sources, refuse_changes
from paceline.config.tensor_spec import TensorSpec
from paceline.storage.folder import inside
from paceline.storage.urls import anchor
from paceline.wire.messages.model import Described, ModelIdentity, tensors_digest
from paceline.wire.messages.scripts import ScriptDescribed

_START_ANEW = "To start a new run, choose another `out`, or delete this one."
_NO_FILE = "interactive.py"


def declare_script(out: str | None, seed: int, train: Json) -> ScriptJob:
    """The job of the script that this process runs. A notebook has no file, and no arguments of its own."""
    main = sys.modules["__main__"]
    file = Path(getattr(main, "__file__", ""))
    is_users = file.suffix == ".py" and not {"site-packages", "dist-packages"} & {*file.parts}
    script, spec = (file if is_users else Path(_NO_FILE)).absolute(), getattr(main, "__spec__", None)
    return ScriptJob.parse(
        {
            "script": str(script),
            "arguments": sys.argv[1:] if script.is_file() else [],
            "module": spec.name if spec and is_users else None,
            "working_folder": str(Path.cwd()),
            "out": anchor(out, Path()) if out else str(script.with_name("runs") / script.stem),
            "seed": seed,
            "train": {key: value for key, value in train.items() if value is not None},
        }
    )


def overridden(declared: ScriptJob, job: ScriptJob) -> ScriptJob:
    """`job`, with the script's own settings where it has none."""
    train = declared.train.model_copy(update=job.train.model_dump(exclude_none=True))
    return job.model_copy(update={"train": train, "seed": declared.seed if job.seed is None else job.seed})


def with_length(job: ScriptJob, steps: int | None, epochs: int | None) -> ScriptJob:
    if any(job.train.length):
        return job
    if steps is None and epochs is None:
        raise InputError("the run has no length; give training.steps its steps= or epochs=")
    length = {key: value for key, value in {"steps": steps, "epochs": epochs}.items() if value is not None}
    return job.model_copy(update={"train": type(job.train).parse(job.train.model_dump() | length)})


def resolve_script(job: ScriptJob, folder: RunFolder) -> ScriptJob:
    """With what the run has kept from earlier launches, once the script has said the rest."""
    before = check_script(job, folder)
    threads = (
        job.train.threads
        or (before and before.train.threads)
        or int(os.environ.get(DEFAULT_THREADS, 0))
        or max(cores() // job.train.batches_per_step, 1)
    )
    kept = before.train.model_dump(include={"skip_batches", "deterministic"}) if before else {}
    train = job.train.model_copy(update={**kept, **job.train.model_dump(), "threads": threads})
    return job.model_copy(update={"train": train})


def check_script(job: ScriptJob, folder: RunFolder) -> ScriptJob | None:
    """Refuse what would alter the run's result. Returns the job that the run is held to, if any."""
    folder.check_usable()
    folder.check_can_go_on()
    pins = folder.read_pins() if folder.has_results() or folder.live_generation() else None
    if not pins:
        if folder.checkpoints.committed():
            raise InputError(f"{folder.location} has checkpoints but no pins.json; restore that file")
        return None
    if not isinstance(before := folder.read_any_job(pins), ScriptJob):
        raise InputError(
            f"{folder.location} is the run of a recipe, and not of a script; choose another `out`"
        )
    pinned = pins.model.identity.sources
    now = digest_sources(read_sources(job, list(pinned)))
    if Path(job.script).name != Path(before.script).name:
        raise InputError(f"{folder.location} is the run of {Path(before.script).name}. {_START_ANEW}")
    if changed := [name for name in pinned if now[name] != pinned[name]]:
        raise InputError(
            f"{changed[0]} has changed since the run in {folder.location} started, so it cannot resume. "
            f"Restore it, as from the run's {PINNED_CODE}/. {_START_ANEW}"
        )
    refuse_changes(before, overridden(before, job), _START_ANEW)
    with suppress(DamagedCheckpoint):  # Whoever loads it names it.
        for checkpoint in folder.checkpoints.committed()[:1]:
            check_skipped(
                before.train,
                overridden(before, job).train,
                folder.checkpoints.open(checkpoint)[0].position.batches,
            )
    return before


def describe_script(
    job: ScriptJob, folder: RunFolder, tensors: tuple[TensorSpec, ...], data: str
) -> ScriptDescribed:
    """`data` is a digest. A run with results is held to it here, before anything in its folder changes."""
    script = Path(job.script)
    names = (
        [*imported_beside(job.code_folder / script.name), script.relative_to(job.code_folder).as_posix()]
        if script.is_file()
        else []
    )
    files = {name: data for name, data in read_sources(job, names).items() if data is not None}
    identity = ModelIdentity(
        settings="", sources=digest_sources(files), tensors=tensors_digest(tensors), inputs={"data": data}
    )
    if folder.has_results() and (pins := folder.read_pins()):
        check_same_script(identity, pins.model.identity)
    model = Described(identity=identity, tensors=tensors, default_optimizer={})
    return ScriptDescribed(job=job.model_dump(exclude_none=True), model=model, files=files)


def pin_script(folder: RunFolder, script: ScriptDescribed) -> None:
    """A run that has pins keeps them, and takes this launch's length."""
    if not (pins := folder.read_pins()):
        for name, data in script.files.items():
            folder.files.write(f"{PINNED_CODE}/{inside(name)}", data)
    folder.pin(ScriptJob.parse(script.job), pins or Pins(listings={}, model=script.model))


def check_same_script(own: ModelIdentity, pinned: ModelIdentity) -> None:
    for name in (name for name, each in pinned.sources.items() if own.sources.get(name, each) != each):
        raise InputError(f"this worker's {name} is not the one that the run began with")
    if own.tensors != pinned.tensors:
        raise InputError("the script builds other tensors than the run has; check its libraries' versions")
    if own.inputs != pinned.inputs:
        raise InputError(
            "the script's data is not what this run began with: its length or its first batch differs. If "
            "the script draws random numbers to make it, as random_split does, seed them first."
        )
