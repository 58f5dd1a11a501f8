"""A checkpoint's dense weights as a safetensors file, streamed with no torch and in little memory."""

import json
import math
from collections.abc import Iterator, Mapping

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.config.tensor_spec import ITEM_SIZES, TensorSpec
from paceline.wire.messages.model import VALUE

WEIGHTS_FILE = "model.safetensors"

_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def check_exportable(tensors: tuple[TensorSpec, ...]) -> None:
    for tensor in tensors:
        if tensor.saved_as and tensor.dtype not in _DTYPES:
            raise InputError(
                f"{tensor.name} is {tensor.dtype}, which safetensors cannot store; change its dtype"
            )


def weights_contents(
    tensors: tuple[TensorSpec, ...], reader: CheckpointReader
) -> Iterator[bytes | memoryview]:
    # The widest elements come first, which keeps every tensor aligned.
    named = [(name, tensor) for tensor in tensors for name in tensor.saved_as]
    named.sort(key=lambda entry: (-entry[1].item_size, entry[0]))
    yield safetensors_header({name: (tensor.dtype, tensor.shape) for name, tensor in named})
    for _, tensor in named:
        yield from (values.data for values in reader.read(tensor.name, 0, tensor.count, VALUE))


def safetensors_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]], **metadata: str) -> bytes:
    """For tensors of these dtypes and shapes, whose bytes follow in this order."""
    header: Json = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * ITEM_SIZES[dtype]
        header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded
