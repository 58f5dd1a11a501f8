"""How a new copy of a shard gets its state. No I/O.

It gets every push and every `Apply` at once, and the state before those from the next checkpoint, which the
survivors write while training goes on. Only if its backlog grows too large do the steps wait.
"""

from paceline.base.events import Event
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Fill, Filled, Position
from paceline.wire.messages.training import JobPlan

_BACKLOG_BYTES = 1 << 30
_ROWS_BYTES = 1 << 20
"""About what a batch pushes to a shard's sparse tables."""


class CopyFilling:
    def __init__(self, plan: JobPlan, start: Position, dense_bytes: int) -> None:
        self.waiting = {copy.endpoint.member for copy in plan.copies if copy.is_new}
        self._generation, self._start = plan.generation, start
        self._most_batches = _BACKLOG_BYTES // (dense_bytes // max(len(plan.shards), 1) + _ROWS_BYTES)
        self._order: Fill | None = None

    @property
    def wants_checkpoint(self) -> bool:
        return bool(self.waiting) and self._order is None

    def offer(self, position: Position, stored: Stored) -> None:
        """A checkpoint that is committed."""
        if self.wants_checkpoint and position.progress >= self._start.progress:
            self._order = Fill(generation=self._generation, position=position, stored=stored)

    def order(self, holder: str) -> Fill | None:
        return self._order if holder in self.waiting else None

    def on_message(self, report: Filled) -> Event | None:
        if not (order := self.order(report.shard)) or report.step != order.position.step:
            return None
        if report.problem:
            self._order = None
            return Event(f"{report.shard} waits for another checkpoint: {report.problem}", "warning")
        self.waiting.remove(report.shard)
        return None

    def holds_up(self, position: Position, *, is_saving: bool) -> bool:
        is_under_way = bool(self.waiting) and (is_saving or self._order is not None)
        return is_under_way and position.batches - self._start.batches > self._most_batches
