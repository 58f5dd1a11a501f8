"""The shared memory through which one end of a direct connection hands payloads to the other.

Only its owner writes to it. Its rules:
- One half takes copies. A copy stays until the peer has answered it or, at a shard, has sent its next call.
- The other half is lent out, so that a payload can be made where the peer will read it. It stays for as long
  as anything refers to it.
"""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from paceline.channel.memory import Segment

Room = Callable[[int], memoryview]
"""Gives memory in which to make a payload of so many bytes."""

_HALF_BYTES = 4 << 20
_LEAST_BYTES = 16 << 10
"""Less is quicker through the socket."""


def private_room(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class OwnWindow:
    def __init__(self) -> None:
        self._segment = Segment(2 * _HALF_BYTES)
        self.ref = self._segment.ref
        self._lending = threading.Lock()
        self._lease: Callable[[], object] = lambda: None

    def room(self, size: int) -> memoryview:
        """A `Room`, for any thread: the second half if that is free, and else private memory."""
        with self._lending:
            if not _is_worth_sharing(size) or self._lease() is not None:
                return private_room(size)
            lease = np.frombuffer(self._segment.memory, np.uint8, size, _HALF_BYTES)
            self._lease = weakref.ref(lease)
            return lease.data

    def show(self, payload: memoryview) -> int | None:
        """Where the peer will find the payload, or None if it has to take the socket."""
        if not _is_worth_sharing(len(payload)):
            return None
        if payload.obj is self._lease() and len(payload) == len(memoryview(payload.obj)):
            return _HALF_BYTES
        self._segment.memory[: len(payload)] = payload
        return 0


def _is_worth_sharing(size: int) -> bool:
    return _LEAST_BYTES <= size <= _HALF_BYTES
