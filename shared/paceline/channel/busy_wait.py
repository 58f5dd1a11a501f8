"""Stays awake through waits that tend to be brief, since a core that has gone to sleep is slow to wake.

A lookout gives way to every other task and thread while it watches. After a long wait it sleeps at once,
until a wait has been brief again.
"""

import os
import time

from paceline.channel.blocking_or_async import Waiter, poll

AWAKE_SECONDS = 0.0005
_BRIEF_SECONDS = 2 * AWAKE_SECONDS
"""A wait that is slept through takes longer, as the peer is likely to be asleep too."""


class Lookout:
    def __init__(self) -> None:
        self._is_brisk = False

    async def wait(self, descriptor: int, waiter: Waiter, seconds: float) -> None:
        """Until the descriptor is readable, or the time has run out."""
        began, is_ready = time.monotonic(), False
        while self._is_brisk and not is_ready and time.monotonic() - began < min(AWAKE_SECONDS, seconds):
            os.sched_yield()
            await waiter.sleep(0)
            is_ready = poll(descriptor, 0)
        is_ready = is_ready or await waiter.ready(descriptor, max(began + seconds - time.monotonic(), 0))
        self._is_brisk = is_ready and time.monotonic() - began < _BRIEF_SECONDS
