"""Says what a long wait is for."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.base.events import warn

FIRST_SECONDS = 5.0
_LATER_SECONDS = 30.0


@contextmanager
def warning_if_slow(awaited: str) -> Iterator[None]:
    """From a thread, since the block may not yield."""
    ended, began = threading.Event(), time.monotonic()

    def remind() -> None:
        pause = FIRST_SECONDS
        while not ended.wait(pause):
            warn(f"waiting for {awaited} ({time.monotonic() - began:.0f} s so far)")
            pause = _LATER_SECONDS

    threading.Thread(target=remind, name="reminder", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
