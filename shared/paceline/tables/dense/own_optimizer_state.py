"""The state of a user's optimizer, which has one parameter, as tensors that a checkpoint can hold.

A checkpoint knows only flat tensors, so a slot's name says the rest: `["state", "step", "int"]` is a Python
integer under that key of the parameter's state, and `["group", "d", [2, 3]]` a tensor in its group.
"""

import json
from typing import Any

import torch

_NUMBERS = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}


def own_slots(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    slots = {}
    for place, entries in _places(optimizer).items():
        for key, value in entries.items():
            if place == "group" and key in ("params", "lr"):  # The schedule sets the rate.
                continue
            if isinstance(value, torch.Tensor):
                slots[json.dumps([place, key, value.shape])] = value.contiguous()
            elif (kind := type(value).__name__) in _NUMBERS:
                slots[json.dumps([place, key, kind])] = torch.tensor(value, dtype=_NUMBERS[kind])
            elif place == "state" and value is not None:
                raise TypeError(f"its state {key!r} is a {kind}, and a checkpoint holds tensors and numbers")
    return slots


def empty_slot(slot: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    shape = json.loads(slot)[2]
    return torch.zeros([] if isinstance(shape, str) else shape, dtype=dtype, device=device)


def set_own_slots(optimizer: torch.optim.Optimizer, slots: dict[str, torch.Tensor]) -> None:
    for slot, tensor in slots.items():
        place, key, form = json.loads(slot)
        _places(optimizer)[place][key] = tensor.item() if isinstance(form, str) else tensor


def _places(optimizer: torch.optim.Optimizer) -> dict[str, dict[str, Any]]:
    (group,) = optimizer.param_groups
    return {"state": optimizer.state[group["params"][0]], "group": group}
