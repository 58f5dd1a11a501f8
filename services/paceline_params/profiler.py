"""The thread on which a shard works, which can time that work by operation and table."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from paceline.base.errors import InputError
from paceline.base.worker_thread import WorkerThread
from paceline.transport.payloads import DONE, NO_PAYLOAD, Reply
from paceline.wire.message import Message
from paceline.wire.messages.table_calls import Profiled, StartProfiler, StopProfiler, Timing

T = TypeVar("T")


class ProfiledThread(WorkerThread):
    _totals: dict[tuple[str, str], tuple[int, float, float]] | None = None

    def start_or_stop_profiler(self, call: StartProfiler | StopProfiler) -> Reply:
        if isinstance(call, StartProfiler):
            self._totals = {}
            return DONE
        totals, self._totals = self._totals, None
        if totals is None:
            raise InputError("a shard's profiler is not running; call start_profiler first")
        timings = tuple(
            Timing(operation=_snake_case(kind), table=table, calls=calls, seconds=seconds, longest=longest)
            for (kind, table), (calls, seconds, longest) in list(totals.items())
        )
        return Profiled(timings=timings), NO_PAYLOAD

    async def run_timed(self, function: Callable[..., T], message: Message, *arguments: Any) -> T:
        return await self.run(self.call_timed, function, message, *arguments)

    def call_timed(self, function: Callable[..., T], message: Message, *arguments: Any) -> T:
        """On the calling thread. The time counts under the message's type, and its table if it has one."""
        if (totals := self._totals) is None:
            return function(message, *arguments)
        start = time.perf_counter()
        try:
            return function(message, *arguments)
        finally:
            taken, key = time.perf_counter() - start, (type(message).__name__, getattr(message, "table", ""))
            calls, seconds, longest = totals.get(key, (0, 0.0, 0.0))
            totals[key] = (calls + 1, seconds + taken, max(longest, taken))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
