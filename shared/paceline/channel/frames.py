"""The frame format of every direct connection, and its parser, which does no I/O.

A frame is two little-endian lengths (u32 and u64), an encoded message, and a payload of raw bytes.

The parser's rules:
- It never asks for a byte beyond the message, so the payload can go straight to its destination.
- It checks both lengths against its limits before it takes any memory.
- Bad input raises `MessageError` and nothing else. The stream is then of no more use.
"""

import struct
from collections import deque
from typing import NamedTuple

from paceline.base.errors import MessageError
from paceline.wire.codec import MAX_MESSAGE_BYTES, decode, encode
from paceline.wire.message import Message

LENGTHS = struct.Struct("<IQ")
_DECODED_CACHE_SIZE = 6
"""Enough for a tensor message's header, and for the frame that announces each slot of a ring."""


class Frame(NamedTuple):
    message: Message
    payload_size: int


def frame_head(message: Message, payload_size: int = 0) -> bytes:
    """All of a frame but its payload."""
    encoded = encode(message)
    return LENGTHS.pack(len(encoded), payload_size) + encoded


class FrameParser:
    """Write the stream's next bytes at the start of `space`, and call `advance` with their count."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES, payload_limit: int | None = None) -> None:
        self._limit = limit
        self._payload_limit = payload_limit
        self._lengths = memoryview(bytearray(LENGTHS.size))
        self._encoded: bytearray | None = None
        self._payload_size = 0
        self._recent: deque[tuple[bytearray, Message]] = deque(maxlen=_DECODED_CACHE_SIZE)
        self.space = self._lengths

    @property
    def is_between_frames(self) -> bool:
        return self.space is self._lengths

    def advance(self, count: int) -> Frame | None:
        """The frame whose message these bytes complete. Its payload is for the caller to read."""
        if count < len(self.space):
            self.space = self.space[count:]
            return None
        if self._encoded is None:
            self._encoded = bytearray(self._check_lengths())
            self.space = memoryview(self._encoded)
            return None
        encoded, self._encoded, self.space = self._encoded, None, self._lengths
        return Frame(self._decode(encoded), self._payload_size)

    def _decode(self, encoded: bytearray) -> Message:
        """Messages are immutable, so a repeat of a recent one, as most are, needs no decoding."""
        for known, message in self._recent:
            if known == encoded:
                return message
        self._recent.appendleft((encoded, message := decode(encoded)))
        return message

    def _check_lengths(self) -> int:
        size, self._payload_size = LENGTHS.unpack(self._lengths)
        if not size:
            raise MessageError("a frame has no message")
        if size > self._limit:
            raise MessageError(f"a message of {size:,} bytes is over the limit of {self._limit:,}")
        if self._payload_limit is not None and self._payload_size > self._payload_limit:
            raise MessageError(
                f"a payload of {self._payload_size:,} bytes is over the limit of {self._payload_limit:,}"
            )
        return int(size)


def copy_into(data: memoryview, space: memoryview) -> int:
    """Copy as much as fits, and return how much that was."""
    count = min(len(data), len(space))
    space[:count] = data[:count]
    return count
