"""Large tensors cross between the processes of one host through a ring of slots in the sender's memory.

The sender fills one slot while the receiver empties another. That is two copies, but they run side by side
and through the cache; the shared memory stays small, and a received tensor depends on no other process.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from paceline.base.errors import MessageError
from paceline.channel.frames import copy_into, frame_head
from paceline.channel.memory import Segment
from paceline.wire.messages.channel import ParcelPiece

SLOT_BYTES = 2 << 20
SLOTS = 4
WORTH_SHARING_BYTES = 64 << 10
"""Less than this is quicker through the socket, which has to announce it anyway."""


class SharedRing:
    """The sender's end. Slots are freed in the order in which they were filled."""

    def __init__(self) -> None:
        self._segment = Segment(SLOTS * SLOT_BYTES)
        self.ref = self._segment.ref
        self._filled = self._freed = 0

    @property
    def is_full(self) -> bool:
        return self._filled - self._freed == SLOTS

    def fill(self, buffers: Iterable[memoryview]) -> memoryview:
        """Copy the buffers into the next slot. Returns the frame that tells the receiver of it."""
        if self._filled == self._freed:  # The first slot is the likeliest to be in the cache.
            self._filled = self._freed = 0
        start = stop = self._filled % SLOTS * SLOT_BYTES
        for buffer in buffers:
            stop += bulk_copy(buffer, self._segment.memory[stop : start + SLOT_BYTES])
        self._filled += 1
        return _piece_frame(start, stop - start)

    def undo_fill(self) -> None:
        """Undo the last `fill`, of which the receiver was never told."""
        self._filled -= 1

    def free(self) -> None:
        if self._freed == self._filled:
            raise MessageError("a piece was copied that was never sent")
        self._freed += 1


@lru_cache(maxsize=64)
def _piece_frame(offset: int, size: int) -> memoryview:
    return memoryview(frame_head(ParcelPiece(offset=offset, size=size)))


def bulk_copy(data: memoryview, space: memoryview) -> int:
    """Like `copy_into`, but a large copy lets other threads run."""
    count = min(len(data), len(space))
    if count < WORTH_SHARING_BYTES:
        return copy_into(data, space)
    np.frombuffer(space, np.uint8, count)[:] = np.frombuffer(data, np.uint8, count)
    return count
