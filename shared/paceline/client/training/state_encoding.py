"""A `state_dict` as plain values and named tensors, so that a checkpoint needs no pickle.

A value that msgpack lacks becomes a list that starts with the name of its kind.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from paceline.base.errors import InputError
from paceline.wire.tensors import dtype_name

_PLAIN = (type(None), bool, float, str, bytes)
_SERIES: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {each.__name__: each for each in (dict, OrderedDict, Counter)}


def encode(value: Any, path: str, keep: Callable[[str, torch.Tensor], str]) -> Any:
    """`keep` takes each tensor with its path, and returns the name under which it is kept."""
    kind = type(value)
    if kind in _PLAIN or (kind is int and abs(value) < 2**63):
        return value
    if kind is int:
        return ["int", hex(value)]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return ["tensor", keep(path, value), value.is_cpu]
    if isinstance(value, np.ndarray | np.generic) and not (value.dtype.hasobject or value.dtype.names):
        return ["numpy", value.dtype.str, value.shape, value.tobytes(), kind is np.ndarray]
    if kind in (torch.dtype, torch.device):
        return [kind.__name__, dtype_name(value)]
    if kind in _MAPPINGS.values():
        items = [
            [encode(key, path, keep), encode(each, f"{path}/{key}", keep)] for key, each in value.items()
        ]
        return [kind.__name__, items, encode(getattr(value, "_metadata", None), path, keep)]
    if kind in (*_SERIES.values(), deque):
        items = [encode(each, f"{path}/{index}", keep) for index, each in enumerate(value)]
        return [kind.__name__, items, getattr(value, "maxlen", None)]
    raise InputError(
        f"{path} is a {kind.__name__}, which a checkpoint cannot hold without pickle. "
        "Keep tensors, arrays, numbers and strings, in lists, tuples, sets and dicts."
    )


def decode(encoded: Any, tensors: dict[str, torch.Tensor], device: torch.device) -> Any:
    """A tensor that was on an accelerator goes to `device`."""
    match encoded:
        case ["int", digits]:
            return int(digits, 16)
        case ["tensor", name, is_on_cpu]:
            return tensors[name] if is_on_cpu else tensors[name].to(device)
        case ["numpy", dtype, shape, data, is_array]:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if is_array else array[()]
        case ["dtype", name]:
            return getattr(torch, name)
        case ["device", name]:
            return torch.device(name) if name == "cpu" else device
        case [kind, items, metadata] if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind](
                dict([decode(each, tensors, device) for each in item] for item in items)
            )
            if metadata:
                mapping._metadata = decode(metadata, tensors, device)
            return mapping
        case [kind, items, longest]:
            values = [decode(each, tensors, device) for each in items]
            return deque(values, longest) if kind == "deque" else _SERIES[kind](values)
    return encoded
