"""Lists a model's tensors and tables, as the coordinator and the shards know them."""

from collections import defaultdict

import torch
import xxhash

from paceline.base.errors import InputError
from paceline.base.user_code import imported_beside
from paceline.checkpoint.weights_file import check_exportable
from paceline.config.job import TrainerJob
from paceline.config.resolve import digest_sources, read_sources
from paceline.config.tensor_spec import Role, TensorSpec
from paceline.model.recipe import Recipe
from paceline.tables.sparse.update_rule import Rules, accessor_for
from paceline.wire.messages.model import Described, ModelIdentity, TableSpec, tensors_digest
from paceline.wire.tensors import bytes_of, dtype_name


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A tied one is listed once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def sources_of(job: TrainerJob) -> dict[str, bytes]:
    """The user's code, once the model is built."""
    files = read_sources(job, imported_beside(job.model.recipe_file) if job.model.recipe_file else ())
    return {name: data for name, data in files.items() if data is not None}


def describe(job: TrainerJob, recipe: Recipe, model: torch.nn.Module, sources: dict[str, bytes]) -> Described:
    saved_as = defaultdict(list)
    for name, value in model.state_dict(keep_vars=True).items():
        saved_as[id(value)].append(name)
    outer = _embeddings_and_head(model)
    tensors = tuple(
        _specify(recipe, name, tensor, tuple(saved_as[id(tensor)]), is_hidden=id(tensor) not in outer)
        for name, tensor in named_tensors(model).items()
    )
    check_exportable(tensors)
    tables = _specify_tables(job, recipe)
    if not tables and not any(tensor.role == "trained" and tensor.count for tensor in tensors):
        raise InputError(f"the model of {type(recipe).__name__} has no parameter to train")
    identity = ModelIdentity(
        settings=job.fingerprint(),
        sources=digest_sources(sources),
        tensors=tensors_digest(tensors),
        inputs=recipe._inputs(),
    )
    return Described(
        identity=identity,
        tensors=tensors,
        tables=tables,
        default_optimizer=recipe.default_optimizer(),
        frozen=_digest_frozen(model),
        previews=type(recipe).preview is not Recipe.preview,
        classes=tuple(recipe._classes or ()),
    )


def _embeddings_and_head(model: torch.nn.Module) -> set[int]:
    """The ids of their parameters. The head is the last linear layer that is trained."""
    modules = list(model.modules())
    embeddings = [each for each in modules if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    head = [each for each in modules if isinstance(each, torch.nn.Linear) and each.weight.requires_grad][-1:]
    return {id(each) for module in (*embeddings, *head) for each in module.parameters()}


def _digest_frozen(model: torch.nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for parameter in model.parameters():
        if not parameter.requires_grad:
            digest.update(bytes_of(parameter))
    return digest.hexdigest()


def _specify_tables(job: TrainerJob, recipe: Recipe) -> tuple[TableSpec, ...]:
    rules = Rules(job.rule_files)
    return tuple(
        TableSpec(name=name, config=config, accessor=accessor_for(config, rules.own_rule(config)))
        for name, config in recipe.tables.in_use().items()
    )


def _specify(
    recipe: Recipe, name: str, tensor: torch.Tensor, saved_as: tuple[str, ...], *, is_hidden: bool
) -> TensorSpec:
    if torch.nn.parameter.is_lazy(tensor) or tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise InputError(
            f"{name} is not a dense tensor on the CPU; `build` must return a model that is ready"
        )
    role: Role = "buffer"
    overrides, owner = {}, ""
    if isinstance(tensor, torch.nn.Parameter):
        role = "trained" if tensor.requires_grad else "frozen"
        overrides = recipe.optimizer_overrides(name, tensor) if tensor.requires_grad else {}
        owner = recipe.optimizer_of(name)
    dtype = dtype_name(tensor.dtype)
    return TensorSpec(
        name=name,
        dtype=dtype,
        shape=tensor.shape,
        role=role,
        saved_as=saved_as,
        owner=owner,
        is_hidden_matrix=is_hidden and role == "trained" and tensor.ndim == 2,
        optimizer=overrides,
    )
