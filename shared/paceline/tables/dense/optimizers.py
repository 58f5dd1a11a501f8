"""Builds torch.optim's own optimizers over pieces of parameters."""

import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from paceline.base.errors import InputError, suggest
from paceline.base.user_code import load_class, names_code
from paceline.base.values import Json
from paceline.config.optimizer import CLASSES, OptimizerConfig
from paceline.tables.dense.own_optimizer_state import own_slots

_FUSED_BY_DEFAULT = ("adam", "adamw")
_own_classes: dict[str, type[torch.optim.Optimizer]] = {}


def allow_own_classes(specs: Iterable[str]) -> None:
    """Those that this process's job file names. A message can choose among them, and loads no code."""
    _own_classes.update(
        {Path(spec).name: load_class(spec, torch.optim.Optimizer, "optimizer.name") for spec in specs}
    )


def is_own(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) in _own_classes.values()


def build_optimizer(
    name: str, parameters: Iterable[tuple[torch.Tensor, Json]]
) -> list[torch.optim.Optimizer]:
    """One optimizer for each distinct set of arguments, so that every set passes torch's own checks.

    A set that has a `name` of its own is for that class.
    """
    groups: dict[str, tuple[Json, list[torch.Tensor]]] = {}
    for parameter, given in parameters:
        arguments = {"name": name, **given}
        can_fuse = parameter.is_floating_point() and not arguments.get("foreach")
        if can_fuse and arguments["name"] in _FUSED_BY_DEFAULT:
            arguments = {"fused": True, **arguments}
        # A user's class may look across its tensors, and which lie together depends on the processes.
        alone = id(parameter) if names_code(arguments["name"]) else None
        groups.setdefault(json.dumps([arguments, alone], sort_keys=True), (arguments, []))[1].append(
            parameter
        )
    return [_build(tensors, **arguments) for arguments, tensors in groups.values()]


def check_optimizer(name: str, argument_sets: Iterable[Json]) -> None:
    """Take a step on a dummy parameter, since torch finds some mistakes only then."""
    distinct = {json.dumps(arguments, sort_keys=True): arguments for arguments in argument_sets}
    for arguments in distinct.values():
        parameter = torch.zeros(1, 1)
        parameter.grad = torch.zeros(1, 1)
        (optimizer,) = build_optimizer(name, [(parameter, arguments)])
        try:
            optimizer.step()
            if is_own(optimizer):
                own_slots(optimizer)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise _rejected(arguments.get("name", name), arguments, error) from None


def _build(tensors: list[torch.Tensor], /, name: str, **arguments: Any) -> torch.optim.Optimizer:
    kind: Any = getattr(torch.optim, CLASSES[name]) if name in CLASSES else _own_classes.get(name)
    if kind is None:
        choice = "Start this process with the job's file." if names_code(name) else suggest(name, CLASSES)
        raise InputError(f"optimizer: unknown optimizer {name!r}. {choice}")
    _, *parameters = inspect.signature(kind).parameters.values()
    known = {each.name for each in parameters}
    for key in () if any(each.kind is each.VAR_KEYWORD for each in parameters) else arguments.keys() - known:
        choices = known | OptimizerConfig.model_fields.keys()
        raise InputError(f"optimizer: unknown key {key!r} for {name}. {suggest(key, choices)}")
    # Fused SGD needs all of a group's parameters to get their first gradient in the same step.
    groups = [{"params": [tensor]} for tensor in tensors] if name == "sgd" else tensors
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    try:
        optimizer: torch.optim.Optimizer = kind(groups, **values)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise _rejected(name, arguments, error) from None
    return optimizer


def _rejected(name: str, arguments: Json, error: Exception) -> InputError:
    kind = f"torch.optim.{CLASSES[name]}" if name in CLASSES else name
    return InputError(f"optimizer: {kind} refuses {arguments}: {error}")
