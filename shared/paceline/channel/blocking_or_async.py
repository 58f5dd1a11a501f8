"""One piece of code for threads and for asyncio.

Whatever may wait is a coroutine that takes a `Waiter`. With `ON_LOOP` it is awaited as usual. With `BLOCKING`
it never suspends, so `run_blocking` takes it to its end with no event loop. Either way the caller does its
own I/O, and no message has to wake a second thread.
"""

import asyncio
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Coroutine
from concurrent import futures
from typing import Any, TypeVar

from paceline.base.blocking import run_in_own_loop
from paceline.base.errors import InputError

T = TypeVar("T")
OneShotEvent = futures.Future[None]

_LONGEST_WAIT = 3600.0


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self.seconds = math.inf if seconds is None else seconds
        self._at = time.monotonic() + self.seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._at

    def left(self, at_most: float = _LONGEST_WAIT) -> float:
        return max(0.0, min(self._at - time.monotonic(), at_most))


def new_event() -> OneShotEvent:
    """A future that many threads and tasks may wait for, since none of them can cancel it."""
    event = OneShotEvent()
    event.set_running_or_notify_cancel()
    return event


class _Blocking:
    async def ready(self, descriptor: int, seconds: float, *, or_writable: bool = False) -> bool:
        """Wait until the descriptor is readable. False if the time ran out."""
        return poll(descriptor, seconds, or_writable)

    async def until(self, event: OneShotEvent, seconds: float) -> None:
        futures.wait([event], seconds)

    async def sleep(self, seconds: float) -> None:
        if seconds:
            time.sleep(seconds)

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine that needs a real event loop."""
        return run_in_own_loop(coroutine)


class _OnLoop:
    def __init__(self) -> None:
        self._watched: set[tuple[asyncio.AbstractEventLoop, int]] = set()

    async def ready(self, descriptor: int, seconds: float, *, or_writable: bool = False) -> bool:
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[bool] = loop.create_future()

        def wake(is_ready: bool) -> None:
            if not woken.done():
                # A loop that was kept busy may run its timers before it looks at its descriptors.
                woken.set_result(is_ready or poll(own, 0, or_writable))

        # A loop has one callback for a descriptor, so each further task waits on a duplicate.
        own = os.dup(descriptor) if (loop, descriptor) in self._watched else descriptor
        self._watched.add((loop, own))
        timer = loop.call_later(seconds, wake, False)
        try:
            loop.add_reader(own, wake, True)
            if or_writable:
                loop.add_writer(own, wake, True)
            return await woken
        finally:
            timer.cancel()
            loop.remove_reader(own)
            if or_writable:
                loop.remove_writer(own)
            self._watched.remove((loop, own))
            if own != descriptor:
                os.close(own)

    async def until(self, event: OneShotEvent, seconds: float) -> None:
        wrapped = asyncio.wrap_future(event)
        try:
            await asyncio.wait([wrapped], timeout=seconds)
        finally:
            wrapped.cancel()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await coroutine


Waiter = _Blocking | _OnLoop
BLOCKING = _Blocking()
ON_LOOP = _OnLoop()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a coroutine suspended although it was given BLOCKING")


class FairLock:
    """A lock for threads and tasks alike, which they get in the order in which they asked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[int, OneShotEvent | None]] = deque()
        """The holder and then those that wait, each with the id of its thread."""

    @property
    def is_locked(self) -> bool:
        return bool(self._queue)

    async def acquire(self, waiter: Waiter, deadline: Deadline) -> bool:
        """False if the deadline passed first."""
        thread = threading.get_ident()
        with self._lock:
            if not self._queue:
                self._queue.append((thread, None))
                return True
            if waiter is BLOCKING and any(other == thread for other, _ in self._queue):
                raise InputError("this would block the event loop that it waits for; use the `_async` form")
            event = new_event()
            self._queue.append((thread, event))
        is_acquired = False
        try:
            while not (is_acquired := event.done()) and not deadline.has_passed:
                await waiter.until(event, deadline.left())
        finally:
            if not is_acquired:
                self._remove((thread, event))
        return is_acquired

    def release(self) -> None:
        self._remove(self._queue[0])

    def _remove(self, entry: tuple[int, OneShotEvent | None]) -> None:
        with self._lock:
            self._queue.remove(entry)
            if self._queue and (event := self._queue[0][1]) and not event.done():
                event.set_result(None)


def poll(descriptor: int, seconds: float, or_writable: bool = False) -> bool:
    watched = select.poll()
    watched.register(descriptor, select.POLLIN | (select.POLLOUT if or_writable else 0))
    return bool(watched.poll(1000 * seconds))
