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
Manner = Literal["in turn", "aside", "parked"]
"""A call that waits for other clients begins in its turn, and then steps aside so that later ones can run.
For one that is parked, not even `flush` waits."""

_MOST_WAITING_BYTES = 256 << 20
"""Beyond this, a caller waits for room."""
_ERRAND_BYTES = 4096
_MOST_MERGED_KEYS = 1 << 18
_FAILURES_KEPT = 64


@dataclass(eq=False, slots=True)
class Errand(Generic[T]):
    work: Work[T] | RowPull
    future: Future[T]
    size: int
    manner: Manner


class Dispatcher:
    def __init__(self, joined: AbstractAsyncContextManager[Session]) -> None:
        """Returns once the session is open."""
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=lambda: uvloop.run(self._run(joined)), name="ParamClient", daemon=True
        )
        self._waiting: deque[Errand[Any]] = deque()
        self._room, self._waiting_bytes, self._is_closed = threading.Condition(), 0, False
        self._failed: list[Future[Any]] = []
        self._asides: dict[asyncio.Task[Any], Manner] = {}
        self._opened: Future[Session] = Future(self._thread)
        self._thread.start()
        self.session = self._opened.result()

    @property
    def is_open(self) -> bool:
        return not self._is_closed and os.getpid() == self._pid

    def submit(self, work: Work[T] | RowPull, size: int = 0, *, manner: Manner = "in turn") -> Future[T]:
        if os.getpid() != self._pid:
            raise InputError("a ParamClient cannot be used after a fork; make one in each process")
        errand: Errand[T] = Errand(work, Future(self._thread), size + _ERRAND_BYTES, manner)
        with self._room:
            if threading.current_thread() is not self._thread:
                self._room.wait_for(lambda: self._waiting_bytes < _MOST_WAITING_BYTES or self._is_closed)
            if self._is_closed:
                raise InputError("this ParamClient is closed")
            self._waiting_bytes += errand.size
            self._loop.call_soon_threadsafe(self._enqueue, errand)
        return errand.future

    def refuse(self, error: InputError) -> Future[Any]:
        """A call that fails in its turn."""

        async def fail(_: Session) -> None:
            raise error

        return self.submit(fail)

    def flush(self, *, asides: bool) -> Future[None]:
        async def raise_unseen(_: Session) -> None:
            earlier = [task for task, manner in self._asides.items() if manner == "aside"]
            if earlier and asides:
                await asyncio.wait(earlier)
            errors, self._failed = [future.failure for future in self._failed], []
            for error in filter(None, errors):
                if not (isinstance(error, ShardRestarted) and error.is_seen):
                    raise error

        return self.submit(raise_unseen, manner="parked")

    def close(self) -> None:
        """Calls that have not ended fail."""
        with self._room:
            if not self.is_open:
                return
            self._is_closed = True
            self._room.notify_all()
            self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join()

    async def _run(self, joined: AbstractAsyncContextManager[Session]) -> None:
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        try:
            async with joined as session:
                self._serving = asyncio.create_task(self._serve(session))
                self._opened.set_result(session)
                with suppress(asyncio.CancelledError):
                    await self._serving
                await cancel(*self._asides)
                self._fail_waiting(_closed())
        except Exception as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)

    def _enqueue(self, errand: Errand[Any]) -> None:
        self._waiting.append(errand)
        self._news.set()

    async def _serve(self, session: Session) -> None:
        while True:
            while not self._waiting:
                self._news.clear()
                await self._news.wait()
            if (manner := self._waiting[0].manner) != "in turn":
                task = asyncio.create_task(self._carry_out(session, take_next(self._waiting)))
                self._asides[task] = manner
                task.add_done_callback(self._asides.pop)
                await asyncio.sleep(0)
            else:
                await self._carry_out(session, take_next(self._waiting))

    async def _carry_out(self, session: Session, errands: list[Errand[Any]]) -> None:
        work = errands[0].work
        ends: list[Any] = []
        try:
            if isinstance(work, RowPull):
                ends = await pull_rows(
                    session, [each.work for each in errands if isinstance(each.work, RowPull)]
                )
            else:
                ends = [await work(session)]
        except Exception as error:
            ends = [error] * len(errands)
        finally:
            for errand, end in zip(errands, ends or [_closed()] * len(errands), strict=True):
                self._resolve(errand, end)
        if isinstance(ends[0], ShardUnreachable):  # Or each would wait as long again.
            self._fail_waiting(
                ShardUnreachable(f"this call was not sent, as an earlier one failed: {ends[0]}")
            )

    def _fail_waiting(self, error: Exception) -> None:
        while self._waiting:
            self._resolve(self._waiting.popleft(), error)

    def _resolve(self, errand: Errand[Any], end: Any) -> None:
        with self._room:
            self._waiting_bytes -= errand.size
            self._room.notify_all()
        if isinstance(end, Exception):
            self._failed = [*(each for each in self._failed if each.failure), errand.future][:_FAILURES_KEPT]
            errand.future.set_exception(end)
        else:
            errand.future.set_result(end)


def take_next(waiting: deque[Errand[Any]]) -> list[Errand[Any]]:
    """The first errand and, if it is a pull, the later ones that may go with it and change no result."""
    taken = [waiting.popleft()]
    if isinstance(first := taken[0].work, RowPull):
        keys = first.keys.size
        for errand in waiting:
            if not isinstance(pull := errand.work, RowPull):
                break
            if pull.table == first.table:
                keys += pull.keys.size
                if pull.training != first.training or keys > _MOST_MERGED_KEYS:
                    break
                taken.append(errand)
        for errand in taken[1:]:
            waiting.remove(errand)
    return taken


def _closed() -> JobError:
    return JobError("the ParamClient was closed before this call had ended")
