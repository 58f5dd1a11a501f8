"""A caller's arrays and tensors, checked and seen as numpy. torch is imported only for a tensor."""

from collections.abc import Iterable, Sequence
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import InputError
from paceline.tables.sparse.keys import Floats, Keys

if TYPE_CHECKING:
    import torch

ArrayLike: TypeAlias = "torch.Tensor | NDArray[Any]"
Arrays: TypeAlias = "ArrayLike | Iterable[ArrayLike]"
KeysLike: TypeAlias = "ArrayLike | Sequence[int]"

_COUNTS = ("bool", "uint8", "int8", "int16", "int32", "int64", "uint32", "uint64", "float32", "float64")


def as_keys(keys: KeysLike) -> Keys:
    """An int64 stands for the uint64 with the same bits."""
    if isinstance(keys, list | tuple | range):  # numpy alone would make floats of some mixes.
        return np.fromiter(map(_as_key, keys), np.uint64, len(keys))
    return _as_numpy(cast("ArrayLike", keys), "keys", "uint64", "int64").view(np.uint64)


def as_floats(values: ArrayLike, what: str) -> Floats:
    return _as_numpy(values, what, "float32")


def as_counts(counts: ArrayLike, what: str, shape: tuple[int, ...]) -> Floats:
    floats = _as_numpy(counts, what, *_COUNTS).astype(np.float32, copy=False)
    check_shape(what, floats.shape, shape)
    if floats.size and not 0 <= floats.min() <= floats.max() < np.inf:
        raise InputError(f"{what} must be finite, and not negative")
    return floats.reshape(-1)


def as_list(arrays: Arrays) -> list[ArrayLike]:
    return list(arrays) if isinstance(arrays, Iterable) and not hasattr(arrays, "dtype") else [arrays]  # type: ignore[list-item]


def check_shape(what: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise InputError(f"{what} should have the shape {list(wanted)}, not {list(shape)}")


def expect_tensors() -> None:
    """Import torch in the caller's thread. On the client's event loop it would hold up the heartbeats."""
    import torch  # noqa: F401


def to_tensor(array: NDArray[Any]) -> "torch.Tensor":
    import torch

    return torch.from_numpy(array)


class OutputBuffer:
    """Where pulled values go: the caller's own memory or, if that is strided or on a device, a buffer."""

    def __init__(self, out: ArrayLike) -> None:
        _check_dtype(out, "out", "float32")
        self._out = out
        if isinstance(out, np.ndarray):
            if not out.flags.writeable:
                raise InputError("out is read-only")
            self._is_direct = out.flags.c_contiguous
        else:
            self._is_direct = out.is_cpu and out.is_contiguous()
        if not self._is_direct:
            strides = out.strides if isinstance(out, np.ndarray) else out.stride()
            if any(
                step < 0 or (step == 0 and size > 1) for step, size in zip(strides, out.shape, strict=True)
            ):
                raise InputError("out is reversed or expanded, and cannot be filled; pass a copy")
        self.array = as_floats(out, "out") if self._is_direct else np.empty(tuple(out.shape), np.float32)

    def finish(self) -> "torch.Tensor":
        out = to_tensor(self._out) if isinstance(self._out, np.ndarray) else self._out
        if not self._is_direct:
            out.data.copy_(to_tensor(self.array))
        return out


def bytes_of(array: NDArray[Any]) -> memoryview:
    """Of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def _as_key(key: object) -> int:
    if not (isinstance(key, Integral) and -(2**63) <= int(key) < 2**64):
        raise InputError(f"keys should be whole numbers of 64 bits, not {key!r}")
    return int(key) % 2**64


def _as_numpy(array: ArrayLike, what: str, *dtypes: str) -> NDArray[Any]:
    _check_dtype(array, what, *dtypes)
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


@cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _check_dtype(array: ArrayLike, what: str, *dtypes: str) -> None:
    if not isinstance(array, np.ndarray):
        import torch

        if not isinstance(array, torch.Tensor):
            raise InputError(f"{what} should be a tensor or a numpy array, not {type(array).__name__}")
        if array.layout != torch.strided:
            raise InputError(f"{what} should be a dense tensor, not {array.layout}")
    if (dtype := _name_of(array.dtype)) not in dtypes:
        raise InputError(f"{what} should be {' or '.join(dtypes)}, not {dtype}")
