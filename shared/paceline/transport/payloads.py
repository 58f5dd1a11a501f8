"""A payload is the raw bytes that go with a message. A large one may travel in pieces."""

import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.base.errors import MessageError
from paceline.base.tasks import together
from paceline.wire.message import Message
from paceline.wire.messages.calls import Outcome
from paceline.wire.messages.parameters import PIECE_BYTES

Reply = tuple[Message, memoryview]
"""An answer and its payload."""
Allocator = Callable[[int], memoryview]
"""Gives the memory in which to build a payload of so many bytes."""

NO_PAYLOAD = memoryview(b"")
DONE: Reply = (Outcome(), NO_PAYLOAD)

_PIECES_IN_FLIGHT = 4
_ABANDONED_SECONDS = 60.0


def private_buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


async def in_pieces(start: int, stop: int, move: Callable[[int, int], Coroutine[Any, Any, object]]) -> None:
    """Call `move` with each piece's start and stop, a few at a time, so that Redis never holds more."""
    pieces = range(start, stop, PIECE_BYTES)
    remaining = iter(pieces)

    async def move_remaining() -> None:
        for at in remaining:
            await move(at, min(at + PIECE_BYTES, stop))

    if pieces:
        await together(*(move_remaining() for _ in pieces[:_PIECES_IN_FLIGHT]))


@dataclass
class _PartialUpload:
    buffer: memoryview
    stops: dict[int, int] = field(default_factory=dict)
    """Where each piece ends, by where it starts."""
    written_at: float = 0.0


class Uploads:
    """The payloads that are being received. Their pieces may come in any order, and more than once."""

    def __init__(self) -> None:
        self._open: dict[str, _PartialUpload] = {}

    def write(self, name: str, offset: int, data: bytes, new_buffer: Callable[[], memoryview]) -> None:
        self.place(name, offset, len(data), new_buffer)[:] = data

    def place(self, name: str, offset: int, size: int, new_buffer: Callable[[], memoryview]) -> memoryview:
        """The memory for a piece, which the caller fills."""
        now, stop = time.monotonic(), offset + size
        if name not in self._open:
            recent = (each for each in self._open.items() if now - each[1].written_at < _ABANDONED_SECONDS)
            self._open = {**dict(recent), name: _PartialUpload(new_buffer())}
        upload = self._open[name]
        if offset < 0 or stop > len(upload.buffer):
            raise MessageError("a piece lies outside its payload")
        upload.stops[offset], upload.written_at = stop, now
        return upload.buffer[offset:stop]

    def finish(self, name: str, size: int) -> memoryview | None:
        """The buffer that starts with the payload's `size` bytes, or None if a piece is missing."""
        upload, filled = self._open.pop(name, _PartialUpload(NO_PAYLOAD)), 0
        for start, stop in sorted(upload.stops.items()):
            if start <= filled:
                filled = max(filled, stop)
        return upload.buffer if filled == size else None
