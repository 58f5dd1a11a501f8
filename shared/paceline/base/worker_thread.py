"""Runs blocking work off the calling thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class WorkerThread:
    """One thread, so calls run in the order in which they were made, even those that were abandoned."""

    def __init__(self, name: str, set_up: Callable[[], object] | None = None) -> None:
        self._executor = ThreadPoolExecutor(1, name, initializer=set_up)

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    def submit(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> Future[T]:
        """For a caller that has no event loop."""
        return self._executor.submit(function, *arguments)

    def close(self) -> None:
        self._executor.shutdown()
