"""Endless data: how far to read for each step, and how its rows make batches. No I/O.

Its rules:
- A chunk has at most a step's records, and its rows are spread evenly over whole steps. So a step's cursor
  lies between two chunks, and a resume reads no record again.
- Where a chunk is known to have ended, from `cuts` or from the cursor, it ends there again.
- A reader that makes no steps waits for full batches, so that all its ranks cut alike.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

from paceline.base.errors import PacelineError
from paceline.config.data import DataConfig
from paceline.data.order.batch_cutter import ChunkRows, Cut, RankShare, counted
from paceline.data.order.cursor import check_cursor, counts_at, make_cursor
from paceline.data.order.plan import ChunkTask, IssuedTask
from paceline.data.record_counts import RecordCounts
from paceline.wire.cursor import Cursor, LaneState


class StreamPlan:
    """It has the methods of `Plan`. A cursor's `row` counts the batches that its chunk has given."""

    finished = False

    def __init__(
        self,
        config: DataConfig,
        cursor: Cursor,
        shard: RankShare,
        batches_per_step: int | None,
        cuts: Sequence[int],
    ) -> None:
        check_cursor(cursor, 1)
        self._config, self._shard, self._cuts = config, shard, cuts
        self._waits = batches_per_step is None or shard.ranks > 1
        self._batches = shard.ranks if self._waits else batches_per_step or 1
        self._head: LaneState | None = cursor["lanes"][0]
        self._counts, self._given = counts_at(cursor), cursor["row"]
        self._queue, self._number = deque[IssuedTask](), 0

    def issue(self, window: int) -> list[ChunkTask]:
        if self._head is None or len(self._queue) >= window:
            return []
        count, full = self._head.get("records", 0), self._batches * self._config.batch_size
        later = bisect_right(self._cuts, count)
        is_known = later < len(self._cuts) and self._cuts[later] <= count + full
        end = LaneState(
            until=self._cuts[later] if is_known else count + full, is_fixed=is_known or self._waits
        )
        self._queue.append(IssuedTask(task := ChunkTask(self._number, 0, 0, end | self._head)))
        self._head, self._number = None, self._number + 1
        return [task]

    def on_read(self, number: int, after: LaneState | None) -> None:
        if (slot := self._slot(number)) and not slot.read:
            slot.read, slot.after, self._head = True, after, after

    def on_encoded(self, number: int, rows: int, counts: RecordCounts) -> None:
        if (slot := self._slot(number)) and slot.result is None:
            slot.result = rows, counts

    def on_failed(self, number: int, error: PacelineError) -> None:
        if (slot := self._slot(number)) and slot.result is None:
            slot.result = error

    def cut(self) -> Cut | None:
        while self._queue and (slot := self._queue[0]).result:
            if isinstance(slot.result, PacelineError):
                raise slot.result
            if not slot.after:
                break
            if not self._given:
                self._counts = counted(self._counts, slot.result[1], "train", self._config)
            if slot.result[0] >= self._shard.ranks:
                return self._next_batch(slot.task, slot.after, slot.result[0])
            self._queue.popleft()
        return None

    def _next_batch(self, task: ChunkTask, after: LaneState, rows: int) -> Cut:
        rank, ranks = self._shard
        count = min(
            self._batches * math.ceil(rows / (self._batches * self._config.batch_size)), rows // ranks * ranks
        )
        part = ChunkRows(task.number, *(rows * (self._given + rank + edge) // count for edge in (0, 1)))
        self._given = (self._given + ranks) % count
        if not self._given:
            self._queue.popleft()
        state = task.state | {"until": after["records"], "is_fixed": True} if self._given else after
        cursor = make_cursor(0, [state], 0, self._given, self._counts)
        return Cut([part], 0, cursor, task.number + (not self._given), ends_step=not self._given)

    def _slot(self, number: int) -> IssuedTask | None:
        return next((each for each in self._queue if each.task.number == number), None)
