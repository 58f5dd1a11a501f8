"""A user's tensors to bytes and back. It is a module of its own because it needs torch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from paceline.base.errors import InputError, MessageError
from paceline.channel.frames import LENGTHS, frame_head
from paceline.channel.inbox import QueuedMessage
from paceline.channel.message_limits import MAX_HEADER_BYTES, pack_meta, part_sizes
from paceline.channel.shared_ring import WORTH_SHARING_BYTES
from paceline.config.tensor_spec import ITEM_SIZES
from paceline.wire.messages.channel import Parcel, PeerId, Shape
from paceline.wire.tensors import bytes_of

_DTYPES = {name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_PADDING = bytes(1024)
"""A large tensor starts 64 bytes into a page, and a bare head is just longer than that. Copying to a place
only a few bytes further into its page, as the kernel then would, runs at half speed on AMD processors."""


class Delivery(NamedTuple):
    """One message, as a `Receiver` hands it out. Its tensors are on the CPU, and the caller's to keep."""

    sender: PeerId
    tensors: tuple[torch.Tensor, ...]
    meta: Any = None


class PackedMessage(NamedTuple):
    head: memoryview
    is_shared: bool
    parts: list[memoryview]


class TensorPacker:
    """One for each connection. It caches frame heads, since most messages repeat the same shapes."""

    def __init__(self, max_bytes: int, can_share: bool) -> None:
        self._max_bytes = max_bytes
        self._can_share = can_share
        self._head = lru_cache(maxsize=8)(self._make_head)

    def pack(self, tensors: Sequence[torch.Tensor], meta: object) -> PackedMessage:
        try:
            packed_meta = pack_meta(meta)
        except MessageError as error:
            raise InputError(
                f"this meta cannot be sent: {error}. Use None, numbers, strings, bytes, lists and dicts."
            ) from None
        head, is_shared = self._head(tuple(map(_describe, tensors)), len(packed_meta))
        return PackedMessage(head, is_shared, [memoryview(packed_meta), *map(_bytes, tensors)])

    def _make_head(self, tensors: tuple[tuple[str, Shape], ...], meta_size: int) -> tuple[memoryview, bool]:
        try:
            size = sum(part_sizes(Parcel(tensors=tensors, meta_size=meta_size)))
            is_large = size >= WORTH_SHARING_BYTES
            is_shared, padding = is_large and self._can_share, _PADDING if is_large else b""
            header = Parcel(tensors=tensors, meta_size=meta_size, shared=is_shared, padding=padding)
            head = frame_head(header, 0 if is_shared else size)
            if len(head) - LENGTHS.size > MAX_HEADER_BYTES:
                raise MessageError(f"its shapes take over {MAX_HEADER_BYTES:,} bytes; send fewer tensors")
        except MessageError as error:
            raise InputError(f"this message cannot be sent: {error}") from None
        if size > self._max_bytes:
            raise InputError(
                f"a message of {size:,} bytes is over the receiver's limit of {self._max_bytes:,}; "
                "split it, or raise `max_bytes` of the Receiver"
            )
        return memoryview(head), is_shared


def unpack(message: QueuedMessage) -> Delivery:
    return Delivery(message.sender, tuple(map(_tensor, message.tensors, message.buffers)), message.meta)


def _describe(tensor: torch.Tensor) -> tuple[str, Shape]:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(
            f"expected a tensor, not {type(tensor).__name__}. Pass several as `send(to, *tensors)`, "
            "an array through `torch.from_numpy`, and plain values as `meta=`."
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.dtype not in _NAMES:
        raise InputError("a sparse, nested, quantized or meta tensor cannot be sent; send its dense parts")
    return _NAMES[tensor.dtype], tuple(tensor.shape)


def _bytes(tensor: torch.Tensor) -> memoryview:
    try:
        return tensor.numpy().data.cast("B")  # For a plain tensor this is one torch call, and not eight.
    except (TypeError, RuntimeError):
        return bytes_of(tensor)


def _tensor(description: tuple[str, Shape], buffer: memoryview) -> torch.Tensor:
    name, shape = description
    if name not in _DTYPES:
        raise InputError(f"a tensor of {name} arrived, which torch {torch.__version__} lacks; upgrade it")
    if not buffer:
        return torch.empty(shape, dtype=_DTYPES[name], device="cpu")
    flat = torch.frombuffer(buffer, dtype=_DTYPES[name])
    return flat if len(shape) == 1 else flat.view(shape)
