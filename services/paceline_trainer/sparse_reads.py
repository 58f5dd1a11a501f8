"""Lets the recipe's thread read sparse rows through the event loop, for the length of one batch."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from paceline.tables.sparse.keys import Floats, Keys

T = TypeVar("T")

RowPuller = Callable[[str, Keys, bool, Floats], Coroutine[Any, Any, None]]


class Abandoned(BaseException):
    """Unwinds a batch whose rows cannot be had. It is no Exception, so that a recipe does not swallow it."""


class SparseReads:
    def __init__(self, pull: RowPuller) -> None:
        self._pull = pull
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_over = False
        self._error: Exception | None = None

    async def serve(self, work: Awaitable[T]) -> T:
        """Await the thread's work. If a read failed, that error is raised and not the recipe's."""
        try:
            return await work
        except Exception as error:
            raise self._error or error from None
        finally:
            self._is_over = True
            for task in self._tasks:
                task.cancel()

    def read(self, table: str, keys: Keys, training: bool, out: Floats) -> None:
        """For the recipe's thread, which it blocks."""
        succeeded: Future[bool] = Future()
        self._loop.call_soon_threadsafe(self._start, succeeded, table, keys, training, out)
        if not succeeded.result():
            raise Abandoned

    def _start(self, succeeded: Future[bool], *arguments: Any) -> None:
        task = asyncio.create_task(self._read(*arguments))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: succeeded.set_result(not (self._is_over or self._error)))

    async def _read(self, *arguments: Any) -> None:
        async with self._turn:
            try:
                if not (self._is_over or self._error):
                    await self._pull(*arguments)
            except Exception as error:
                self._error = error
