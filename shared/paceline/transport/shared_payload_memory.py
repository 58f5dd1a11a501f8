"""The shared memory through which one end of a direct connection hands payloads to the other.

Only its owner writes to it. Its rules:
- The first half takes copies. A copy stays until the peer has answered it or, at a shard, until the peer has
  sent its next call.
- The second half is lent out, so that a payload can be built where the peer will read it. That payload stays
  for as long as anything refers to it.
"""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from paceline.channel.memory import Segment
from paceline.transport.payloads import private_buffer

_HALF_BYTES = 4 << 20
_LEAST_BYTES = 16 << 10
"""A smaller payload is quicker through the socket."""


class SharedWindow:
    def __init__(self) -> None:
        self._segment = Segment(2 * _HALF_BYTES)
        self.ref = self._segment.ref
        self._lock = threading.Lock()
        self._lent: Callable[[], object] = lambda: None

    def allocate(self, size: int) -> memoryview:
        """The second half if that is free, and else private memory. Any thread may call it."""
        with self._lock:
            if not _is_worth_sharing(size) or self._lent() is not None:
                return private_buffer(size)
            array = np.frombuffer(self._segment.memory, np.uint8, size, _HALF_BYTES)
            self._lent = weakref.ref(array)
            return array.data

    def place(self, payload: memoryview) -> int | None:
        """The offset at which the peer will find the payload, or None if it has to go through the socket."""
        if not _is_worth_sharing(len(payload)):
            return None
        if payload.obj is self._lent() and len(payload) == len(memoryview(payload.obj)):
            return _HALF_BYTES
        self._segment.memory[: len(payload)] = payload
        return 0


def _is_worth_sharing(size: int) -> bool:
    return _LEAST_BYTES <= size <= _HALF_BYTES
