"""Takes calls from any thread, and runs them in order on an event loop in a thread of its own.

A call begins when the one before it has ended on every shard. Pulls of one table that are waiting side by
side go as one.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import uvloop

from paceline.base.errors import InputError, JobError
from paceline.base.tasks import cancel
from paceline.client.params.errors import ShardRestarted, ShardUnreachable
from paceline.client.params.future import Future
from paceline.client.params.session import Session
from paceline.client.params.sparse import RowPull, pull_rows

T = TypeVar("T")
Work = Callable[[Session], Awaitable[T]]
Ordering = Literal["sequential", "background", "detached"]
"""A call that waits for other clients begins in order, and then goes on in the background so that later ones
can run. Not even `flush` waits for a detached one."""

_MOST_WAITING_BYTES = 256 << 20
"""Beyond this, a caller blocks."""
_CALL_OVERHEAD_BYTES = 4096
_MOST_MERGED_KEYS = 1 << 18
_FAILURES_KEPT = 64


@dataclass(eq=False, slots=True)
class QueuedCall(Generic[T]):
    work: Work[T] | RowPull
    future: Future[T]
    size: int
    ordering: Ordering


class Dispatcher:
    def __init__(self, opening: AbstractAsyncContextManager[Session]) -> None:
        """Returns once the session is open."""
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=lambda: uvloop.run(self._run(opening)), name="ParamClient", daemon=True
        )
        self._waiting: deque[QueuedCall[Any]] = deque()
        self._capacity, self._waiting_bytes, self._is_closed = threading.Condition(), 0, False
        self._failed: list[Future[Any]] = []
        self._background: dict[asyncio.Task[Any], Ordering] = {}
        self._opened: Future[Session] = Future(self._thread)
        self._thread.start()
        self.session = self._opened.result()

    @property
    def is_open(self) -> bool:
        return not self._is_closed and os.getpid() == self._pid

    def submit(
        self, work: Work[T] | RowPull, size: int = 0, *, ordering: Ordering = "sequential"
    ) -> Future[T]:
        if os.getpid() != self._pid:
            raise InputError("a ParamClient cannot be used after a fork; make one in each process")
        call: QueuedCall[T] = QueuedCall(work, Future(self._thread), size + _CALL_OVERHEAD_BYTES, ordering)
        with self._capacity:
            if threading.current_thread() is not self._thread:
                self._capacity.wait_for(lambda: self._waiting_bytes < _MOST_WAITING_BYTES or self._is_closed)
            if self._is_closed:
                raise InputError("this ParamClient is closed")
            self._waiting_bytes += call.size
            self._loop.call_soon_threadsafe(self._enqueue, call)
        return call.future

    def refuse(self, error: InputError) -> Future[Any]:
        """A call that fails, after the calls that were made before it."""

        async def fail(_: Session) -> None:
            raise error

        return self.submit(fail)

    def flush(self, *, background: bool) -> Future[None]:
        async def raise_unseen(_: Session) -> None:
            earlier = [task for task, ordering in self._background.items() if ordering == "background"]
            if earlier and background:
                await asyncio.wait(earlier)
            errors, self._failed = [future.failure for future in self._failed], []
            for error in filter(None, errors):
                if not (isinstance(error, ShardRestarted) and error.is_seen):
                    raise error

        return self.submit(raise_unseen, ordering="detached")

    def close(self) -> None:
        """Calls that have not ended fail."""
        with self._capacity:
            if not self.is_open:
                return
            self._is_closed = True
            self._capacity.notify_all()
            self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join()

    async def _run(self, opening: AbstractAsyncContextManager[Session]) -> None:
        self._loop, self._has_calls = asyncio.get_running_loop(), asyncio.Event()
        try:
            async with opening as session:
                self._serving = asyncio.create_task(self._serve(session))
                self._opened.set_result(session)
                with suppress(asyncio.CancelledError):
                    await self._serving
                await cancel(*self._background)
                self._fail_waiting(_closed())
        except Exception as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)

    def _enqueue(self, call: QueuedCall[Any]) -> None:
        self._waiting.append(call)
        self._has_calls.set()

    async def _serve(self, session: Session) -> None:
        while True:
            while not self._waiting:
                self._has_calls.clear()
                await self._has_calls.wait()
            if (ordering := self._waiting[0].ordering) != "sequential":
                task = asyncio.create_task(self._run_calls(session, take_next(self._waiting)))
                self._background[task] = ordering
                task.add_done_callback(self._background.pop)
                await asyncio.sleep(0)
            else:
                await self._run_calls(session, take_next(self._waiting))

    async def _run_calls(self, session: Session, calls: list[QueuedCall[Any]]) -> None:
        work = calls[0].work
        results: list[Any] = []
        try:
            if isinstance(work, RowPull):
                pulls = [each.work for each in calls if isinstance(each.work, RowPull)]
                results = await pull_rows(session, pulls)
            else:
                results = [await work(session)]
        except Exception as error:
            results = [error] * len(calls)
        finally:
            for call, result in zip(calls, results or [_closed()] * len(calls), strict=True):
                self._resolve(call, result)
        if isinstance(results[0], ShardUnreachable):  # Otherwise each waiting call would time out in turn.
            unsent = ShardUnreachable(f"this call was not sent, as an earlier one failed: {results[0]}")
            self._fail_waiting(unsent)

    def _fail_waiting(self, error: Exception) -> None:
        while self._waiting:
            self._resolve(self._waiting.popleft(), error)

    def _resolve(self, call: QueuedCall[Any], result: Any) -> None:
        with self._capacity:
            self._waiting_bytes -= call.size
            self._capacity.notify_all()
        if isinstance(result, Exception):
            self._failed = [*(each for each in self._failed if each.failure), call.future][:_FAILURES_KEPT]
            call.future.set_exception(result)
        else:
            call.future.set_result(result)


def take_next(waiting: deque[QueuedCall[Any]]) -> list[QueuedCall[Any]]:
    """The first call and, if it is a pull, the later ones that may go with it and change no result."""
    taken = [waiting.popleft()]
    if isinstance(first := taken[0].work, RowPull):
        keys = first.keys.size
        for call in waiting:
            if not isinstance(pull := call.work, RowPull):
                break
            if pull.table == first.table:
                keys += pull.keys.size
                if pull.training != first.training or keys > _MOST_MERGED_KEYS:
                    break
                taken.append(call)
        for call in taken[1:]:
            waiting.remove(call)
    return taken


def _closed() -> JobError:
    return JobError("the ParamClient was closed before this call had ended")
