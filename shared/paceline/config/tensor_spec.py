"""One tensor of a model, with the optimizer's arguments for it."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from paceline.base.values import FrozenModel, Json

ELEMENT_WISE = {
    name.lower(): name
    for name in "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
}
"""The optimizers that update each element by itself, and so can be cut across shards."""
Role = Literal["trained", "buffer", "frozen"]

_NAMES_BY_SIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2 "
    "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}


def _check_dtype(dtype: str) -> str:
    if dtype not in ITEM_SIZES:
        raise ValueError(f"values of {dtype} cannot be sent")
    return dtype


Dtype = Annotated[str, AfterValidator(_check_dtype)]


class TensorSpec(FrozenModel):
    name: str
    dtype: Dtype
    shape: tuple[NonNegativeInt, ...]
    role: Role = "trained"
    saved_as: tuple[str, ...] = ()
    """Its names in the state_dict: several for a tied parameter, and none for a non-persistent buffer."""
    owner: str = ""
    """Which of the recipe's optimizers it belongs to."""
    is_hidden_matrix: bool = False
    """Whether it is a matrix, and neither an embedding nor the output layer."""
    optimizer: Json = Field(default_factory=dict)
    """The optimizer's arguments for it."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_divisible(self) -> bool:
        """Whether its optimizer can step a part of it."""
        return self.optimizer.get("name", "sgd") in ELEMENT_WISE

    @property
    def item_size(self) -> int:
        return ITEM_SIZES[self.dtype]
