"""A mix by tokens: which chunks to read ahead, and which of their rows make each batch. No I/O.

Each source is read by itself, pass after pass. Each row of a batch comes from the source that is furthest
behind its share of the tokens, so the shares hold to within a row at every batch.

Its rules:
- Every batch is full. An epoch ends with the batch in which the last source that has a weight ends a pass.
- Shares count from the last change of the weights.
- Chunks are released in the order of their numbers. So a source that is drawn from rarely gives up its old
  chunks, and asks for them again.
"""

from collections import Counter, deque
from dataclasses import replace

from paceline.base.errors import InputError, PacelineError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.order.batch_cutter import ChunkRows, Cut, RankShare, counted
from paceline.data.order.cursor import check_cursor, counts_at, ends_epoch, make_cursor
from paceline.data.order.plan import ChunkTask, IssuedTask, IssuedTasks
from paceline.data.record_counts import RecordCounts, check_mostly_good
from paceline.wire.cursor import Cursor, MixPlace, MixState

_CHUNKS_HELD_FOR_EACH = 16


class TokenMixPlan(IssuedTasks):
    """It has the methods of `Plan`."""

    def __init__(
        self,
        config: DataConfig,
        listing: Json,
        cursor: Cursor,
        epochs: int | None,
        shard: RankShare,
        batches_per_step: int,
    ) -> None:
        check_cursor(cursor, listing["lanes"])
        self._config, self._epochs, self._shard, self._batches_per_step = (
            config,
            epochs,
            shard,
            batches_per_step,
        )
        self._names = [source["name"] for source in listing["sources"]]
        start = MixPlace(
            passes=cursor["epoch"], state={}, row=0, tokens=0, has_rows=False, has_ended_pass=False
        )
        saved = cursor.get("mix") or MixState(batches=0, since=1, places=[start] * len(self._names))
        self._batches, self._since = saved["batches"], saved["since"]
        self._places = [each.copy() for each in saved["places"]]
        self._epoch, self._counts = cursor["epoch"] + ends_epoch(cursor), counts_at(cursor)
        self._queues = [deque[IssuedTask]() for _ in self._names]
        super().__init__()
        self._number = 0
        # The batches that the ranks take next, as far as they have come.
        self._rows, self._shares = 0, Counter[str]()
        self._parts: dict[int, ChunkRows] = {}

    @property
    def finished(self) -> bool:
        return self._epochs is not None and self._epoch >= self._epochs

    def issue(self, window: int) -> list[ChunkTask]:
        tasks, ahead = [], 0 if self.finished else max(window // len(self._names), min(window, 2))
        for lane, (queue, place, weight) in enumerate(
            zip(self._queues, self._places, self._weights()[1], strict=True)
        ):
            if not weight or len(queue) >= ahead or (queue and not queue[-1].read):
                continue
            passes, state = (
                (queue[-1].task.epoch, queue[-1].after) if queue else (place["passes"], place["state"])
            )
            tasks.append(ChunkTask(self._number, passes + (state is None), lane, state or {}))
            queue.append(self._slots.setdefault(self._number, IssuedTask(tasks[-1])))
            self._number += 1
        return tasks

    def cut(self) -> Cut | None:
        if self.finished:
            return None
        while self._rows < self._config.batch_size * self._shard.ranks:
            since, weights = self._weights()
            if since != self._since:
                self._since, self._places = since, [place | {"tokens": 0} for place in self._places]
            drawn = (
                (self._places[lane]["tokens"] / weight, lane) for lane, weight in enumerate(weights) if weight
            )
            if not self._draw(min(drawn)[1]):
                return None
        return self._end_batches()

    def _weights(self) -> tuple[int, list[float]]:
        """For the next row, with the step since which they hold."""
        batch = self._batches + self._rows // self._config.batch_size
        return self._config.weights_at(batch // self._batches_per_step + 1)

    def _draw(self, lane: int) -> bool:
        """Take a row, or pass a chunk that has none. False if the chunk is not there yet."""
        place, slot = self._places[lane], next(iter(self._queues[lane]), None)
        if slot and isinstance(slot.result, PacelineError):
            raise slot.result
        if not (slot and slot.read and isinstance(slot.result, tuple)):
            return False
        (rows, counts), row, number = slot.result, place["row"], slot.task.number
        if not (row or place["passes"]):
            own = {key: count for key, count in counts.counts.items() if key not in counts.of_mix}
            self._counts = counted(
                self._counts, replace(counts, counts=own, row_tokens=[]), "train", self._config
            )
        for key in (f"mix:{self._names[lane]}", f"passes:{self._names[lane]}"):
            whole, parts = counts.counts.get(key, 0), max(rows, 1)
            self._shares[key] += whole * (row + 1) // parts - whole * row // parts
        if rows:
            self._shares[f"tokens:{self._names[lane]}"] += counts.row_tokens[row]
            place["row"], place["has_rows"] = row + 1, True
            place["tokens"] += counts.row_tokens[row]
            if self._rows // self._config.batch_size == self._shard.rank:
                first = self._parts[number].start if number in self._parts else row
                self._parts[number] = ChunkRows(number, first, row + 1)
            self._rows += 1
        if place["row"] >= rows:
            self._pass_chunk(lane)
        return True

    def _pass_chunk(self, lane: int) -> None:
        place, slot = self._places[lane], self._slots.pop(self._queues[lane].popleft().task.number)
        place["state"], place["row"] = slot.after or {}, 0
        if slot.after is None:
            check_mostly_good(self._counts, "train", self._config)
            if not place["has_rows"]:
                raise InputError(
                    f"the mix's source {self._names[lane]} has no records; check its files and min_length"
                )
            place["passes"], place["has_ended_pass"] = place["passes"] + 1, True

    def _end_batches(self) -> Cut:
        epoch, parts, lanes = self._epoch, list(self._parts.values()), len(self._names)
        weights = self._config.weights_at(self._since)[1]
        if is_end := all(
            place["has_ended_pass"] for place, weight in zip(self._places, weights, strict=True) if weight
        ):
            self._epoch, self._places = (
                epoch + 1,
                [each | {"has_ended_pass": False} for each in self._places],
            )
        self._counts += RecordCounts(counts=dict(self._shares))
        self._batches, self._rows, self._parts, self._shares = (
            self._batches + self._shard.ranks,
            0,
            {},
            Counter(),
        )
        self._give_up_old_chunks()
        cursor = make_cursor(epoch, [None if is_end else {} for _ in range(lanes)], 0, 0, self._counts)
        cursor["mix"] = {
            "batches": self._batches,
            "since": self._since,
            "places": [each.copy() for each in self._places],
        }
        return Cut(parts, epoch, cursor, min(self._slots, default=self._number))

    def _give_up_old_chunks(self) -> None:
        oldest = self._number - _CHUNKS_HELD_FOR_EACH * len(self._queues)
        for queue in self._queues:
            if queue and queue[0].task.number < oldest and all(each.read and each.result for each in queue):
                while queue:
                    del self._slots[queue.pop().task.number]
