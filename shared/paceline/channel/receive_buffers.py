"""Memory for received tensors. A large buffer is used again once nothing refers to it, and no sooner.

Writing to a used buffer is several times faster than touching new pages. Nobody waits for one: when all
are held, another is made.
"""

import weakref

import numpy as np

from paceline.channel.memory import allocate

_LARGE_BYTES = 256 << 10


class ReceiveBuffers:
    """Buffers come back on any thread, even inside the garbage collector, so it can take no lock."""

    def __init__(self, most_idle_bytes: int) -> None:
        self._most_idle_bytes = most_idle_bytes
        self._idle: dict[int, list[memoryview]] = {}

    def take(self, size: int) -> memoryview:
        if size < _LARGE_BYTES:
            return memoryview(bytearray(size))
        capacity = _round_up(size)
        try:
            buffer = self._idle[capacity].pop()
        except (KeyError, IndexError):
            if not self._has_room(capacity):
                self._idle = {}  # They are of sizes that are no longer sent.
            buffer = allocate(capacity)
        # Every view of these bytes, a tensor's storage included, keeps `lease` alive.
        lease = np.frombuffer(buffer, np.uint8, size)
        weakref.finalize(lease, self._release, buffer).atexit = False  # At exit it may be in use.
        return lease.data

    def close(self) -> None:
        self._most_idle_bytes, self._idle = 0, {}

    def _release(self, buffer: memoryview) -> None:
        if self._has_room(len(buffer)):
            self._idle.setdefault(len(buffer), []).append(buffer)

    def _has_room(self, size: int) -> bool:
        idle = sum(capacity * len(buffers) for capacity, buffers in self._idle.copy().items())
        return idle + size <= self._most_idle_bytes


def _round_up(size: int) -> int:
    """By less than a quarter, so that tensors of nearly one size share their buffers."""
    step = 1 << (size.bit_length() - 3)
    return -(-size // step) * step
