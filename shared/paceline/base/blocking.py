"""Runs a coroutine for blocking code, whose thread may have an event loop already, as in a notebook."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import closing
from typing import Any, TypeVar

from paceline.base.tasks import first
from paceline.base.worker_thread import WorkerThread

T = TypeVar("T")


def run_in_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """If the caller is interrupted, the coroutine is cancelled."""
    abandoned: Future[T] = Future()

    async def until_abandoned() -> T:
        return await asyncio.wrap_future(abandoned)

    with closing(WorkerThread("own-loop")) as thread:
        try:
            return thread.submit(asyncio.run, first(coroutine, until_abandoned())).result()
        finally:
            abandoned.cancel()
