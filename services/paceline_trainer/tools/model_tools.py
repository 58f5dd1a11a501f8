"""Tools that need a run's model, but no running job."""

from itertools import chain, count
from typing import Any

from paceline.base.errors import InputError
from paceline.checkpoint.reading import reading_checkpoint
from paceline.checkpoint.run_folder import SAMPLES
from paceline.config.job import TrainerJob
from paceline.config.optimizer import OptimizerConfig
from paceline.config.train import Device
from paceline.model.description import describe
from paceline.model.export_folder import describe_export, write_model
from paceline.model.load import build_model, load_recipe
from paceline.model.restored_model import restore, restoring
from paceline.model.samples import as_file
from paceline.model.trained_run import TrainedRun
from paceline.storage.folder import open_folder
from paceline.storage.outputs import explain_write_errors, write_file
from paceline.tables.dense.optimizers import allow_own_classes, check_optimizer


def describe_model(job: TrainerJob, on_disk: bool = False) -> str:
    recipe = load_recipe(job)
    model = build_model(recipe, job.seed, on_disk=on_disk)
    optimizer = job.optimizer or OptimizerConfig.parse(recipe.default_optimizer())
    described = describe(job, recipe, model, {})
    tensors = optimizer.configure(described.tensors)
    trained = [tensor for tensor in tensors if tensor.role == "trained"]
    allow_own_classes(job.optimizer_files)
    check_optimizer(optimizer.name, (tensor.optimizer for tensor in trained))
    tables = "".join(f", and table {each.name} of dim {each.config.dim}" for each in described.tables)
    return (
        f"{type(model).__name__} with {sum(tensor.count for tensor in trained):,} trained parameters{tables}"
    )


def draw_sample(
    trained: TrainedRun,
    step: int | None,
    device: Device | None,
    to: str | None,
    *,
    overwrite: bool,
    seed: int,
    **asked: Any,
) -> str:
    """Returns the text, or where the sample was written. `asked` goes to the recipe."""
    with restoring(trained, step, device) as (restored, step), restored.computing(seed):
        sample = restored.recipe.sample(restored.model, **asked)
    if isinstance(sample, str) and not to:
        return sample
    file, files = as_file(sample), trained.run.files
    if to and file.suffix == "png" and not to.lower().endswith(".png"):
        raise InputError(f"--to: the pictures are a PNG file; end {to} in .png")
    stem = f"{SAMPLES}/seed-{seed}" + ("" if step is None else f"-step-{step}")
    names = chain([f"{stem}.png"], (f"{stem}-{number}.png" for number in count(2)))
    target = to or files.url(next(name for name in names if files.read(name) in (None, file.data)))
    return write_file(target, file.data, overwrite=overwrite)


def export_model(trained: TrainedRun, step: int | None, to: str | None, *, overwrite: bool) -> str:
    run = trained.run
    with reading_checkpoint(run, trained.step_or_best(step)) as (manifest, stored):
        restored = restore(trained, manifest, stored, "cpu")
        folder = open_folder(to or run.files.url(f"exports/step-{manifest.position.step}"))
        exported = restored.export(restored.read_rows)
        with explain_write_errors(folder.location):
            write_model(manifest, manifest.as_model(stored), exported, folder, overwrite=overwrite)
            describe_export(run, manifest.position.step, folder)
    return folder.location
