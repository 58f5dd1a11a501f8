"""The future that every call returns."""

import asyncio
import threading
from collections.abc import Generator
from concurrent import futures
from typing import Any, TypeVar

from paceline.base.errors import InputError
from paceline.client.params.errors import ShardRestarted

T = TypeVar("T")


class Future(futures.Future[T]):
    """A `concurrent.futures.Future` that can also be awaited. A call that was made cannot be cancelled."""

    def __init__(self, resolver: threading.Thread) -> None:
        super().__init__()
        self._resolver = resolver
        self.failure: BaseException | None = None
        """Its error, for as long as nobody has asked for it."""
        self.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()

    def set_exception(self, exception: BaseException | None) -> None:
        self.failure = exception
        super().set_exception(exception)

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if threading.current_thread() is self._resolver and not self.done():
            raise InputError("a future's callback cannot wait for another call, which would never run")
        error = super().exception(timeout)
        self.failure = None
        if isinstance(error, ShardRestarted):
            error.is_seen = True
        return error
