"""When to checkpoint, and how far the checkpoint in hand has come. No I/O.

There is one checkpoint at a time. It holds up the next `Apply` only until every shard has copied its state.
A delta for servers is written in the same way, and takes its turn with the checkpoints.
"""

from collections.abc import Callable

from paceline.base.events import Event
from paceline.checkpoint.failures import CheckpointFailures
from paceline.checkpoint.store import CHECKPOINT_SECONDS
from paceline.wire.messages.shards import Position, Save, Saved, Snapped
from paceline_coordinator.protocol.actions import Commit, Regroup
from paceline_coordinator.protocol.delta_schedule import DeltaSchedule


class CheckpointSchedule:
    def __init__(
        self,
        shards: list[str],
        order_for: Callable[[int], Save],
        every: int | None,
        committed: int,
        now: float,
        deltas: DeltaSchedule | None = None,
    ) -> None:
        """`committed` is the last step that needs no checkpoint, or -1 if even step 0 does."""
        self.committed = self._tried = committed
        self._shards = shards
        self._order_for = order_for
        self._every, self._deltas = every, deltas
        self._finished_at = now
        self._failures = CheckpointFailures()
        self._saving: tuple[Save, Position] | None = None
        self._required = self._committing = False
        self._news: dict[str, Snapped | Saved] = {}
        self.is_asked_for = deltas is not None and committed <= 0  # A server starts from a checkpoint.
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
        if self._deltas and self._saving is None and self._deltas.is_due(position.step, now):
            self._saving, self._committing, self._news = (
                (self._deltas.begin(position.step, now), position),
                False,
                {},
            )
        return self._saving is None or len(self._news) == len(self._shards)

    @property
    def has_snapshots(self) -> bool:
        return self._saving is not None and len(self._news) == len(self._shards)

    def order(self, shard: str) -> Save | None:
        """What a shard still has to do."""
        is_open = shard in self._shards and not isinstance(self._news.get(shard), Saved)
        return self._saving[0] if self._saving and is_open else None

    def on_message(self, report: Snapped | Saved) -> None:
        if (order := self.order(report.shard)) and (report.step, report.since) == (order.step, order.since):
            self._news[report.shard] = report

    def commit(self) -> Commit | None:
        """Once, when every shard has written its file or failed to."""
        saved = [news for shard in self._shards if isinstance(news := self._news.get(shard), Saved)]
        if self._saving is None or self._committing or len(saved) < len(self._shards):
            return None
        self._committing = True
        problem = next((each.problem for each in saved if each.problem), None)
        files = (file for each in saved for file in (each.file, each.frozen_file) if file)
        return Commit(self._saving[1], tuple(files), problem, self._saving[0].since)

    def finish(self, problem: str | None, now: float) -> Event | None:
        """Returns the warning for one that has failed."""
        assert self._saving
        (order, position), self._saving = self._saving, None
        if self._deltas and order.since is not None:
            return self._deltas.finish(position, problem, now)
        self._finished_at = now
        if warning := self._failures.record(self._tried, problem, is_required=self._required):
            return Event(warning, "warning")
        self.committed = self._tried
        return None

    def is_any_due(self, step: int, now: float) -> bool:
        return self.is_due(step, now) or bool(self._deltas and self._deltas.is_due(step, now))

    def is_due(self, step: int, now: float) -> bool:
        if self.is_asked_for and step > self._tried and not self.is_busy:
            return True
        if self._every or self._tried < 0:
            every = self._every or 1
            return step // every > self._tried // every
        return step > self._tried and not self.is_busy and now - self._finished_at >= CHECKPOINT_SECONDS
