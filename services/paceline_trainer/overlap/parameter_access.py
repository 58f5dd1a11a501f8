"""Runs a function before a model's code gets hold of a parameter.

A module finds its parameters in a dict, so every `module.weight` passes through it, wherever that is read.
Code that has kept a parameter from earlier, or that is compiled, goes around the dict.
"""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from paceline.model.recipe import Recipe

_LIBRARIES = {"paceline", "peft", "torch", "transformers"}
"""Their recipes and modules look a parameter up each time that they use it."""


def looks_up_parameters(recipe: Recipe, model: torch.nn.Module) -> bool:
    """Whether the code is known to, unless it is compiled."""
    return {type(each).__module__.partition(".")[0] for each in (recipe, *model.modules())} <= _LIBRARIES


class _WatchedParameters(UserDict[str, torch.nn.Parameter | None]):
    def __init__(self, data: dict[str, torch.nn.Parameter | None], on_access: Callable[[int], None]) -> None:
        self.data, self._on_access = data, on_access

    def __getitem__(self, name: str) -> torch.nn.Parameter | None:
        self._on_access(id(parameter := self.data[name]))
        return parameter


@contextmanager
def before_first_access(
    model: torch.nn.Module, parameters: Mapping[str, torch.Tensor], prepare: Callable[[str], None]
) -> Iterator[None]:
    """`prepare` gets each name once: before the block reads that parameter, or else after the block."""
    unread = {id(parameter): name for name, parameter in parameters.items()}

    def on_access(identity: int) -> None:
        if name := unread.pop(identity, None):
            prepare(name)

    owners = [(vars(module), module._parameters) for module in model.modules() if module._parameters]
    try:
        for attributes, own in owners:
            attributes["_parameters"] = _WatchedParameters(own, on_access)
        yield
    finally:
        for attributes, own in owners:
            attributes["_parameters"] = own
    for name in unread.values():
        prepare(name)
