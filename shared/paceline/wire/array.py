"""An array on the wire: a dtype, a shape and raw little-endian bytes in C order.

Dtypes go by their torch names.
"""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, model_validator

from paceline.base.errors import MessageError
from paceline.base.values import FrozenModel
from paceline.config.tensor_spec import ITEM_SIZES, Dtype


class Array(FrozenModel):
    dtype: Dtype
    shape: tuple[NonNegativeInt, ...]
    data: Any
    """bytes, or a memoryview of the source, which must not change until the message is encoded."""

    @classmethod
    def from_numpy(cls, array: NDArray[Any]) -> Self:
        flat = np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("<")).reshape(-1)
        return cls(dtype=array.dtype.name, shape=array.shape, data=flat.view(np.uint8).data)

    def to_numpy(self) -> NDArray[Any]:
        """A view of the message's bytes, which is read-only in a message that was received."""
        return np.frombuffer(self.data, dtype=self.dtype).reshape(self.shape)

    def checked(self, dtype: str, *shape: int) -> NDArray[Any]:
        """A copy, if the array is what its receiver expects. A size of -1 matches any."""
        is_shaped = len(shape) == len(self.shape) and all(
            wanted in (-1, size) for wanted, size in zip(shape, self.shape, strict=True)
        )
        if self.dtype != dtype or not is_shaped:
            raise MessageError(f"expected {dtype}{list(shape)}, not {self.dtype}{list(self.shape)}")
        return self.to_numpy().copy()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        size = math.prod(self.shape) * ITEM_SIZES[self.dtype]
        if not isinstance(self.data, bytes | memoryview) or len(self.data) != size:
            raise ValueError(f"{self.dtype} of shape {list(self.shape)} takes {size} bytes of data")
        return self
