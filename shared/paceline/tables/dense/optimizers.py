"""Builds torch.optim's own optimizers over pieces of parameters."""

import inspect
import json
from collections.abc import Iterable
from typing import Any

import torch

from paceline.base.errors import InputError, suggest
from paceline.base.values import Json
from paceline.config.optimizer import CLASSES, OptimizerConfig

_FUSED_BY_DEFAULT = ("adam", "adamw")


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
        groups.setdefault(json.dumps(arguments, sort_keys=True), (arguments, []))[1].append(parameter)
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
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise _rejected(arguments.get("name", name), arguments, error) from None


def _build(tensors: list[torch.Tensor], /, name: str, **arguments: Any) -> torch.optim.Optimizer:
    if name not in CLASSES:
        raise InputError(f"optimizer: unknown optimizer {name!r}. {suggest(name, CLASSES)}")
    kind = getattr(torch.optim, CLASSES[name])
    known = inspect.signature(kind).parameters.keys() - {"params"}
    for key in arguments.keys() - known:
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
    return InputError(f"optimizer: torch.optim.{CLASSES[name]} refuses {arguments}: {error}")
