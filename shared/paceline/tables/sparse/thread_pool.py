"""Spreads a kernel's keys over a few cores. One core cannot keep enough misses of the cache in flight.

A kernel's part takes some 200 µs. An executor's futures would add half as much again, so the helpers have
bare queues.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

from paceline.config.machine import cores

Work = Callable[[slice], None]
Ends = SimpleQueue[BaseException | None]

_THREADS = min(cores(), 4)
_LEAST_KEYS = 6000
"""Fewer are not worth a thread's waking."""
_HEAD_START = 4000
"""About the keys that the caller gets through while a helper wakes."""


def spread(work: Work, count: int) -> None:
    """Call `work` on slices that cover `count` keys. No key's result may depend on another's."""
    parts, ends = max(min(count // _LEAST_KEYS, _THREADS), 1), Ends()
    share = (count - _HEAD_START) // parts
    for part in range(parts - 1):
        _helpers().put((work, slice(part * share, (part + 1) * share), ends))
    try:
        work(slice((parts - 1) * share, count))
    finally:
        errors = [error for _ in range(1, parts) if (error := ends.get())]
    if errors:
        raise errors[0]


@cache
def _helpers() -> SimpleQueue[tuple[Work, slice, Ends]]:
    parts: SimpleQueue[tuple[Work, slice, Ends]] = SimpleQueue()

    def help_with(work: Work, part: slice, ends: Ends) -> None:
        try:
            work(part)
        except BaseException as error:
            ends.put(error)
        else:
            ends.put(None)

    def help_forever() -> None:
        while True:
            help_with(*parts.get())

    for _ in range(_THREADS - 1):
        threading.Thread(target=help_forever, name="rows", daemon=True).start()
    return parts


os.register_at_fork(after_in_child=_helpers.cache_clear)
