"""Decides which chunks to read ahead, and hands their results to the cutter in order. No I/O.

Chunks are taken from the lanes in turn and numbered from 0 as they are asked for. A lane's next chunk
can be asked for once its last one has been read, since that gives its state; encoding can lag behind.
Results may come in any order and any number of times: the batches are the same. So is the point at which
an error is raised, which is when the batches reach the chunk that failed.
"""

from collections import deque
from dataclasses import dataclass

from paceline.base.errors import PacelineError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.order.batch_cutter import BatchCutter, Cut, RankShare
from paceline.data.order.cursor import check_cursor, start_of_epoch
from paceline.data.record_counts import RecordCounts
from paceline.wire.cursor import Cursor, LaneState


@dataclass(frozen=True)
class ChunkTask:
    number: int
    epoch: int
    lane: int
    state: LaneState


@dataclass
class IssuedTask:
    task: ChunkTask
    read: bool = False
    after: LaneState | None = None
    result: tuple[int, RecordCounts] | PacelineError | None = None


class IssuedTasks:
    """Takes the answers to a plan's tasks. Of each kind, only a task's first counts."""

    def __init__(self) -> None:
        self._slots: dict[int, IssuedTask] = {}

    def on_read(self, number: int, after: LaneState | None) -> None:
        if (slot := self._slots.get(number)) and not slot.read:
            slot.read, slot.after = True, after

    def on_encoded(self, number: int, rows: int, counts: RecordCounts) -> None:
        if (slot := self._slots.get(number)) and slot.result is None:
            slot.result = rows, counts

    def on_failed(self, number: int, error: PacelineError) -> None:
        if (slot := self._slots.get(number)) and slot.result is None:
            slot.result = error


class Plan(IssuedTasks):
    def __init__(
        self,
        config: DataConfig,
        listing: Json,
        cursor: Cursor | None = None,
        *,
        epochs: int | None = None,
        shard: RankShare | None = None,
    ) -> None:
        """`epochs` counts from the start of the run, not from `cursor`."""
        super().__init__()
        cursor = cursor or start_of_epoch(0, listing["lanes"])
        check_cursor(cursor, listing["lanes"])
        self._epochs = epochs
        self._cutter = BatchCutter(config, listing["split"], cursor, shard or RankShare())
        self._queue: deque[IssuedTask | None] = deque()  # None marks the end of an epoch.
        # Where asking has got to. A lane stands at a state, or waits for the chunk that will give one.
        self._epoch: int = cursor["epoch"]
        self._heads: list[LaneState | IssuedTask | None] = list(cursor["lanes"])
        self._turn: int = cursor["lane"]
        self._number = 0
        # Where cutting has got to.
        self._lanes: list[LaneState | None] = list(cursor["lanes"])

    @property
    def finished(self) -> bool:
        return self._epochs is not None and self._cutter.epoch >= self._epochs

    def issue(self, window: int) -> list[ChunkTask]:
        """New tasks, so that at most `window` chunks are ahead of the cutter."""
        tasks = []
        while self._epochs is None or self._epoch < self._epochs:
            if all(head is None for head in self._heads):
                self._queue.append(None)
                self._epoch, self._turn, self._heads = self._epoch + 1, 0, [{} for _ in self._heads]
                continue
            head = self._heads[self._turn]
            if isinstance(head, IssuedTask) or len(self._slots) >= window:
                break
            if head is not None:
                slot = IssuedTask(ChunkTask(self._number, self._epoch, self._turn, head))
                self._heads[self._turn] = self._slots[self._number] = slot
                self._queue.append(slot)
                self._number += 1
                tasks.append(slot.task)
            self._turn = (self._turn + 1) % len(self._heads)
        return tasks

    def on_read(self, number: int, after: LaneState | None) -> None:
        if (slot := self._slots.get(number)) and not slot.read:
            self._heads[slot.task.lane] = after
        super().on_read(number, after)

    def cut(self) -> Cut | None:
        """The next batch. None if the plan is finished, or needs more tasks issued or answered."""
        while (cut := self._cutter.cut()) is None:
            if not self._queue or not self._advance():
                return None
        return cut

    def _advance(self) -> bool:
        slot = self._queue[0]
        if slot is None:
            self._cutter.end_epoch()
            self._lanes = [{} for _ in self._lanes]
        elif isinstance(slot.result, PacelineError):
            raise slot.result
        elif slot.read and slot.result is not None:
            task = slot.task
            self._cutter.add(task.number, list(self._lanes), task.lane, *slot.result)
            self._lanes[task.lane] = slot.after
            del self._slots[task.number]
        else:
            return False
        self._queue.popleft()
        return True
