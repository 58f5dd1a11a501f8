"""A checkpoint's dense weights as a safetensors file, streamed with no torch and in little memory."""

import json
import math
from collections.abc import Iterator, Mapping

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.shard_file import EXTENT_BYTES, CheckpointReader, Values
from paceline.config.tensor_spec import ITEM_SIZES, TensorSpec
from paceline.storage.folder import Folder
from paceline.wire.messages.model import VALUE, ShardFile

WEIGHTS_FILE = "model.safetensors"

_LARGEST_HEADER = 100 << 20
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


def as_shard_file(
    folder: Folder, name: str, tensors: Mapping[str, str]
) -> tuple[ShardFile, dict[str, list[int]]]:
    """A safetensors file, as a checkpoint would list it, and the shapes of what it holds of `tensors`.

    `tensors` gives their own names by those in the file.
    """
    dtypes, extents, shapes = {code: dtype for dtype, code in _DTYPES.items()}, [], {}
    try:
        first = 8 + int.from_bytes(folder.read(name, 0, 8) or b"", "little")
        header = json.loads(folder.read(name, 8, min(first, _LARGEST_HEADER)) or b"")
        for key, tensor in tensors.items():
            if key not in header or tensor in shapes:
                continue
            dtype, (begin, end), shapes[tensor] = (
                dtypes[header[key]["dtype"]],
                header[key]["data_offsets"],
                header[key]["shape"],
            )
            for at in range(begin, end, EXTENT_BYTES):
                data = folder.read(name, first + at, first + min(at + EXTENT_BYTES, end)) or b""
                if len(data) < min(EXTENT_BYTES, end - at):
                    raise ValueError("it is cut short")
                values = Values(tensor, VALUE, dtype, (at - begin) // ITEM_SIZES[dtype], memoryview(data))
                extents.append(values.extent_at(first + at))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder.url(name)} is damaged: {error}") from None
    return ShardFile(name=name, extents=tuple(extents)), shapes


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
