"""The sizes of a message's parts and the encoding of its `meta`, on which both ends agree."""

import math
from typing import Any

import msgpack

from paceline.base.errors import MessageError
from paceline.config.tensor_spec import ITEM_SIZES
from paceline.wire.messages.channel import Parcel

MAX_HEADER_BYTES = 16 << 20
"""The limit of a message's header, which lists its dtypes and shapes."""


def part_sizes(header: Parcel) -> list[int]:
    """The size of the message's meta, and then of each tensor."""
    return [header.meta_size, *(_size(shape, ITEM_SIZES[dtype]) for dtype, shape in header.tensors)]


def pack_meta(meta: object) -> bytes:
    if meta is None:
        return b""
    try:
        packed: bytes = msgpack.packb(meta)
    except (TypeError, ValueError, OverflowError) as error:
        raise MessageError(str(error)) from None
    unpack_meta(packed)  # A tuple packs as a dict's key, but comes back as a list, which cannot be one.
    return packed


def unpack_meta(packed: bytes | memoryview) -> Any:
    try:
        return msgpack.unpackb(packed, strict_map_key=False) if packed else None
    except (TypeError, ValueError, msgpack.UnpackException) as error:
        raise MessageError(f"meta that cannot be read ({error or type(error).__name__})") from None


def _size(shape: tuple[int, ...], item_size: int) -> int:
    # Zeros are left out, since even an empty tensor has strides, and those must fit in 64 bits.
    if len(shape) > 64 or math.prod(filter(None, shape)) * item_size >= 2**63:
        raise MessageError(f"a tensor of shape {list(shape)!s:.100} is too large, or has over 64 dimensions")
    return math.prod(shape) * item_size
