"""Which processes hold which shard, and how a new copy gets its state. No I/O.

Its rules:
- A copy counts only if it stands where the furthest does, or holds the gradient that takes it there.
- The copies of one shard lie on different hosts, as far as the spares allow.
- A new copy gets every push and every `Apply` at once, and the state before those from the next checkpoint,
  which the survivors write while training goes on. Only if its backlog grows too large do the steps wait.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Fill, Filled, Position, ShardState
from paceline.wire.messages.training import JobPlan

log = logging.getLogger(__name__)

Holders = list[list[ShardState]]
"""For each shard, its processes. The first is the one that is read from."""
_BACKLOG_BYTES = 1 << 30
_ROWS_BYTES = 1 << 20
"""About what a batch pushes to a shard's sparse tables."""


def whole_set(states: Sequence[ShardState], least_step: int) -> Holders:
    """Of processes that were loaded together, the furthest that have every shard between them, if any do."""
    for ahead in sorted(states, key=_progress, reverse=True):
        holders: Holders = [[] for _ in range(ahead.seat.count if ahead.seat else 0)]
        for each in (each for each in states if _can_reach(each, ahead)):
            assert each.seat
            holders[each.seat.index].append(each)
        if ahead.position.step >= least_step and all(holders):
            return holders
    return []


def furthest(states: Iterable[ShardState]) -> ShardState:
    return max(states, key=_progress)


def with_spares(
    holders: Holders, spares: Sequence[ShardState], copies: int, hosts: Mapping[str, str]
) -> Holders:
    """Every shard gets a first process before any gets a second."""
    holders, left = [list(each) for each in holders], list(spares)
    for count in range(copies):
        for own in (each for each in holders if len(each) == count and left):
            taken, free = {hosts[each.shard] for each in own}, Counter(hosts[each.shard] for each in left)
            best = min(
                left, key=lambda each: (hosts[each.shard] in taken, -free[hosts[each.shard]] * (copies > 1))
            )
            left.remove(best)
            own.append(best)
    return holders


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

    def hear(self, report: Filled) -> None:
        if not (order := self.order(report.shard)) or report.step != order.position.step:
            return
        if report.problem:
            log.warning("%s waits for another checkpoint: %s", report.shard, report.problem)
            self._order = None
        else:
            self.waiting.remove(report.shard)

    def holds_up(self, position: Position, *, is_saving: bool) -> bool:
        is_under_way = bool(self.waiting) and (is_saving or self._order is not None)
        return is_under_way and position.batches - self._start.batches > self._most_batches


def _progress(state: ShardState) -> tuple[tuple[int, int], int]:
    return state.position.progress, state.applied_from


def _can_reach(state: ShardState, ahead: ShardState) -> bool:
    """An `Apply` is sent only once all holders of its generation have its gradient."""
    if state.position.progress < ahead.position.progress:
        return 0 < ahead.applied_from == state.pushed_in
    return (state.position.progress, state.position.cursor) == (
        ahead.position.progress,
        ahead.position.cursor,
    )
