"""Spins through waits that tend to be brief, since a core that has gone to sleep is slow to wake.

It yields to every other task and thread while it spins. After a long wait it goes to sleep at once,
until a wait has been brief again.
"""

import os
import time

from paceline.channel.blocking_or_async import Waiter, poll

SPIN_SECONDS = 0.0005
_BRIEF_SECONDS = 2 * SPIN_SECONDS
"""A wait that is slept through takes longer, as the peer is likely to be asleep too."""


class BusyWait:
    def __init__(self) -> None:
        self._should_spin = False

    async def wait(self, descriptor: int, waiter: Waiter, seconds: float) -> None:
        """Wait until the descriptor is readable, or the time has run out."""
        began, is_ready = time.monotonic(), False
        while self._should_spin and not is_ready and time.monotonic() - began < min(SPIN_SECONDS, seconds):
            os.sched_yield()
            await waiter.sleep(0)
            is_ready = poll(descriptor, 0)
        is_ready = is_ready or await waiter.ready(descriptor, max(began + seconds - time.monotonic(), 0))
        self._should_spin = is_ready and time.monotonic() - began < _BRIEF_SECONDS
