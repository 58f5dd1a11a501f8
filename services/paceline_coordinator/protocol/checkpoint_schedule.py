"""When to checkpoint, and how far the checkpoint in hand has come. No I/O.

There is one checkpoint at a time. It holds up the next `Apply` only until every shard has copied its state.
"""

import logging
from collections.abc import Callable

from paceline.base.errors import JobError
from paceline.checkpoint.store import CHECKPOINT_SECONDS, MOST_FAILED_CHECKPOINTS
from paceline.wire.messages.shards import Position, Save, Saved, Snapped
from paceline_coordinator.protocol.actions import Commit, Regroup

log = logging.getLogger(__name__)


class CheckpointSchedule:
    def __init__(
        self,
        shards: list[str],
        order_for: Callable[[int], Save],
        every: int | None,
        committed: int,
        now: float,
    ) -> None:
        """`committed` is the last step that needs no checkpoint, or -1 if even step 0 does."""
        self.committed = self._tried = committed
        self._shards = shards
        self._order_for = order_for
        self._every = every
        self._finished_at = now
        self._failures = 0
        self._saving: tuple[Save, Position] | None = None
        self._required = self._committing = False
        self._news: dict[str, Snapped | Saved] = {}
        self.is_asked_for = False
        """Set it for a checkpoint of the next step that has none."""

    @property
    def is_busy(self) -> bool:
        return self._saving is not None

    def consider(self, position: Position, required: bool, now: float) -> bool:
        """Start a checkpoint of the shards' present state if one is due. Returns whether they may step on."""
        if (required and self.committed < position.step) or self.is_due(position.step, now):
            if self._saving is None:
                if self._tried == position.step:  # Shards would only repeat their answers to the same order.
                    raise Regroup(f"trying the checkpoint of step {position.step} again")
                self._saving, self._tried = (self._order_for(position.step), position), position.step
                self._required, self._committing, self._news = required, False, {}
                self.is_asked_for = False
            return False
        return self._saving is None or len(self._news) == len(self._shards)

    @property
    def has_snapshots(self) -> bool:
        return self._saving is not None and len(self._news) == len(self._shards)

    def order(self, shard: str) -> Save | None:
        """What a shard still has to do."""
        return self._saving[0] if self._saving and not isinstance(self._news.get(shard), Saved) else None

    def hear(self, report: Snapped | Saved) -> None:
        if (order := self.order(report.shard)) and report.step == order.step:
            self._news[report.shard] = report

    def commit(self) -> Commit | None:
        """Once, when every shard has written its file or failed to."""
        saved = [news for shard in self._shards if isinstance(news := self._news.get(shard), Saved)]
        if self._saving is None or self._committing or len(saved) < len(self._shards):
            return None
        self._committing = True
        problem = next((each.problem for each in saved if each.problem), None)
        files = (file for each in saved for file in (each.file, each.frozen_file) if file)
        return Commit(self._saving[1], tuple(files), problem)

    def finish(self, problem: str | None, now: float) -> None:
        self._saving, self._finished_at = None, now
        if problem is None:
            self.committed, self._failures = self._tried, 0
            return
        self._failures += 1
        failure = f"cannot write the checkpoint of step {self._tried}: {problem}"
        if self._required or self._failures >= MOST_FAILED_CHECKPOINTS:
            raise JobError(f"{failure}. Earlier checkpoints are whole; mend this and run again.")
        log.warning("%s. Training goes on, and the next one is tried when it is due.", failure)

    def is_due(self, step: int, now: float) -> bool:
        if self.is_asked_for and step > self._tried and not self.is_busy:
            return True
        if self._every or self._tried < 0:
            every = self._every or 1
            return step // every > self._tried // every
        return step > self._tried and not self.is_busy and now - self._finished_at >= CHECKPOINT_SECONDS
