"""From a job's `[model]` section to its recipe and its model."""

import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from paceline.base.errors import InputError
from paceline.base.user_code import load_class
from paceline.config.job import BUILT_IN_RECIPES, TrainerJob
from paceline.model.determinism import seed_everything
from paceline.model.recipe import Recipe
from paceline.model.sparse_tables import JobTables
from paceline.tables.dense.arithmetic import on_one_thread
from paceline.wire.tensors import bytes_of

_LEAST_FILE_BYTES = 1 << 20
_LOADED = "_was_left_in_eval_mode"


def load_recipe(job: TrainerJob) -> Recipe:
    name = job.model.recipe
    kind: type[Recipe] = (
        pkgutil.resolve_name(BUILT_IN_RECIPES[name])
        if name in BUILT_IN_RECIPES
        else load_class(name, Recipe, "model.recipe")  # type: ignore[type-abstract]
    )
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(
            f"model.recipe: {kind.__name__} needs a method named {' and one named '.join(missing)}"
        )
    seed_everything(job.seed)
    recipe = kind(job.model.options, job.data)
    recipe.tables = JobTables(job.tables, recipe.default_tables(), job.seed)
    return recipe


def build_model(recipe: Recipe, seed: int, *, on_disk: bool = False) -> torch.nn.Module:
    """The model with its first values, on one thread, since some initializers differ with the number.

    `on_disk` keeps its parameters in temporary files, so that it may be larger than the memory.
    """
    seed_everything(seed)
    with (
        on_one_thread(),
        _noting_loaded_models(),
        register_module_parameter_registration_hook(_move_to_disk) if on_disk else nullcontext(),
    ):
        model = recipe.build()
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"{type(recipe).__name__}.build returned {type(model).__name__}, not a torch.nn.Module"
        )
    _train_loaded_models(model)
    return model


def _move_to_disk(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    is_plain = (
        type(parameter) is torch.nn.Parameter and parameter.is_cpu and parameter.layout == torch.strided
    )
    if is_plain and parameter.is_contiguous() and parameter.nbytes >= _LEAST_FILE_BYTES:
        with tempfile.NamedTemporaryFile() as file:
            file.write(bytes_of(parameter))  # On a full disk this raises, where a mapped page would crash.
            file.flush()
            mapped = torch.from_file(file.name, shared=True, size=parameter.numel(), dtype=parameter.dtype)
        parameter.data = mapped.view(parameter.shape)


@contextmanager
def _noting_loaded_models() -> Iterator[None]:
    """`from_pretrained` leaves a model in eval mode, which must not pass for the recipe's own wish."""
    plain = torch.nn.Module.train

    def train(module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        vars(module)[_LOADED] = not mode and "from_pretrained" in callers  # A deep copy keeps it.
        return plain(module, mode)

    torch.nn.Module.train = train  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.nn.Module.train = plain  # type: ignore[method-assign]


def _train_loaded_models(module: torch.nn.Module, is_trained: bool | None = None) -> None:
    """One that is frozen whole, as a teacher is, stays in eval mode."""
    if vars(module).pop(_LOADED, False):
        if is_trained is None:
            is_trained = any(each.requires_grad for each in module.parameters())
        module.training |= is_trained
    for child in module.children():
        _train_loaded_models(child, is_trained)
