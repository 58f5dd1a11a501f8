"""Puts saved state into a script's objects, and leaves them tied to each other as they were."""

from collections import deque
from typing import Any

import numpy as np
import torch

from paceline.base.values import Json


def load_optimizer(optimizer: torch.optim.Optimizer, groups: list[Json], saved: Json) -> None:
    """torch would replace its groups, which another may share, and cast its state to other dtypes."""
    optimizer.load_state_dict(saved)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    for number, parameter in enumerate(each for group in groups for each in group["params"]):
        for key, value in saved.get("state", {}).get(number, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor):
                # Fused kernels need the state in its parameter's memory format.
                like = parameter if loaded.shape == parameter.shape else loaded
                optimizer.state[parameter][key] = torch.empty_like(
                    like, dtype=value.dtype, device=loaded.device
                ).copy_(value)


def refill(own: Any, saved: Any) -> Any:
    """`saved`, in `own`'s containers where they fit, since the script may have other names for those."""
    if type(own) is not type(saved):
        return saved
    if isinstance(own, dict):
        entries = {key: refill(own.get(key), value) for key, value in saved.items()}
        own.clear()
        own.update(entries)
    elif isinstance(own, list) and len(saved) == len(own) == len(set(map(id, own))):
        own[:] = map(refill, own, saved)
    elif (
        isinstance(own, np.ndarray)
        and (own.shape, own.dtype) == (saved.shape, saved.dtype)
        and own.flags.writeable
    ):
        own[...] = saved
    elif isinstance(own, list | deque | set):
        own.clear()
        (own.update if isinstance(own, set) else own.extend)(saved)
    elif isinstance(own, torch.Tensor) and (own.shape, own.dtype, own.device) == (
        saved.shape,
        saved.dtype,
        saved.device,
    ):
        own.copy_(saved)
    else:
        return saved
    return own


def numbers_of(tree: Any) -> Any:
    """A copy, with None in place of all else."""
    if isinstance(tree, dict):
        return {key: numbers_of(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [numbers_of(each) for each in tree]
    return tree if type(tree) in (int, float) else None


def with_changes(saved: Any, declared_then: Any, declared_now: Any) -> Any:
    """A setting that the script now declares otherwise is changed. One that has moved since is scaled."""
    then, now = declared_then, declared_now
    if then == now or then is None or now is None:
        return saved
    if isinstance(saved, dict) and isinstance(then, dict):
        return {key: with_changes(value, then.get(key), now.get(key)) for key, value in saved.items()}
    if isinstance(saved, list | tuple) and isinstance(then, list) and len(saved) == len(then) == len(now):
        return type(saved)(map(with_changes, saved, then, now))
    if isinstance(saved, int | float):
        return now if saved == then or not then else saved * now / then
    return saved
