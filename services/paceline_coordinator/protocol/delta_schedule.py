"""When to write the next delta for servers, and what it counts from. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass

from paceline.base.events import Event
from paceline.wire.messages.shards import Position, Save

_MOST_SHARE = 0.1
"""Of the time that goes into writing them."""


@dataclass
class DeltaSchedule:
    seconds: float
    order_for: Callable[[int, str], Save]
    since: str
    """The version of the last one."""
    _step: int = 0
    _began: float = 0.0
    _due_at: float = 0.0

    def is_due(self, step: int, now: float) -> bool:
        return step > self._step and now >= self._due_at

    def begin(self, step: int, now: float) -> Save:
        self._step, self._began = step, now
        return self.order_for(step, self.since)

    def finish(self, position: Position, problem: str | None, now: float) -> Event | None:
        """The next one covers for one that has failed."""
        self._due_at = self._began + max(self.seconds, (now - self._began) / _MOST_SHARE)
        if problem:
            return Event(f"cannot write the delta of step {position.step}: {problem}", "warning")
        self.since = position.version
        return None
