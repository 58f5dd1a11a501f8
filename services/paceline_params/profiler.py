"""Time by operation and table, between a `StartProfiler` and a `StopProfiler`."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from paceline.base.errors import InputError
from paceline.wire.message import Message
from paceline.wire.messages.table_calls import Profiled, Timing

T = TypeVar("T")


class Profiler:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[int, float, float]] | None = None

    def start(self) -> None:
        self._totals = {}

    def stop(self) -> Profiled:
        totals, self._totals = self._totals, None
        if totals is None:
            raise InputError("a shard's profiler is not running; call start_profiler first")
        return Profiled(
            timings=tuple(
                Timing(
                    operation=_in_snake_case(kind), table=table, calls=calls, seconds=seconds, longest=longest
                )
                for (kind, table), (calls, seconds, longest) in list(totals.items())
            )
        )

    def timed(self, function: Callable[..., T], message: Message, *arguments: Any) -> T:
        """Call `function`, and count its time under the message's type, and its table if it has one."""
        if (totals := self._totals) is None:
            return function(message, *arguments)
        start = time.perf_counter()
        try:
            return function(message, *arguments)
        finally:
            taken, key = time.perf_counter() - start, (type(message).__name__, getattr(message, "table", ""))
            calls, seconds, longest = totals.get(key, (0, 0.0, 0.0))
            totals[key] = (calls + 1, seconds + taken, max(longest, taken))


def _in_snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
