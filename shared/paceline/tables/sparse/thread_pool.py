"""Spreads a kernel's keys over a few cores. One core cannot keep enough misses of the cache in flight.

A kernel's part takes some 200 µs. An executor's futures would add half as much again, so the worker threads
use bare queues.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

from paceline.config.machine import cores

Work = Callable[[slice], None]
Results = SimpleQueue[BaseException | None]

_THREADS = min(cores(), 4)
_LEAST_KEYS = 6000
"""Fewer are not worth a thread's waking."""
_HEAD_START = 4000
"""About the keys that the caller gets through while a worker wakes."""


def parallel_for(work: Work, count: int) -> None:
    """Call `work` on slices that cover `count` keys. No key's result may depend on another's."""
    parts, results = max(min(count // _LEAST_KEYS, _THREADS), 1), Results()
    share = (count - _HEAD_START) // parts
    for part in range(parts - 1):
        _workers().put((work, slice(part * share, (part + 1) * share), results))
    try:
        work(slice((parts - 1) * share, count))
    finally:
        errors = [error for _ in range(1, parts) if (error := results.get())]
    if errors:
        raise errors[0]


@cache
def _workers() -> SimpleQueue[tuple[Work, slice, Results]]:
    parts: SimpleQueue[tuple[Work, slice, Results]] = SimpleQueue()

    def run_part(work: Work, part: slice, results: Results) -> None:
        try:
            work(part)
        except BaseException as error:
            results.put(error)
        else:
            results.put(None)

    def run_forever() -> None:
        while True:
            run_part(*parts.get())

    for _ in range(_THREADS - 1):
        threading.Thread(target=run_forever, name="rows", daemon=True).start()
    return parts


os.register_at_fork(after_in_child=_workers.cache_clear)
