"""Cuts the rows of consecutive chunks into batches. A state machine that sees only row counts.

- A batch never spans epochs. An epoch's last one may be short, unless `drop_last` drops it.
- With N ranks, N batches are cut at once and share one cursor, which therefore restores under any N.
- The last rows of an epoch are spread evenly, so that every rank gets the same number of batches and
  none is empty. Only where that is impossible (fewer rows than ranks) are any left out.
"""

import logging
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from paceline.base.errors import InputError
from paceline.base.events import Event, announce, warn
from paceline.config.data import DataConfig
from paceline.data.order.cursor import counts_at, make_cursor
from paceline.data.record_counts import MIX_FIGURES, RecordCounts, check_mostly_good, report_faults
from paceline.wire.cursor import Cursor, LaneState

log = logging.getLogger(__name__)

_ENOUGH_TO_JUDGE = 1000


class ChunkRows(NamedTuple):
    """Rows `start` up to `stop` of the chunk with this number."""

    chunk: int
    start: int
    stop: int


class RankShare(NamedTuple):
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Cut:
    parts: list[ChunkRows]
    epoch: int
    cursor: Cursor
    """The position after this batch."""
    spent: int
    """No later batch needs a chunk whose number is lower."""
    ends_step: bool = False
    """In endless data, that its step is to wait for no more."""

    @property
    def rows(self) -> int:
        return sum(part.stop - part.start for part in self.parts)


@dataclass
class _HeldChunk:
    number: int
    lanes: list[LaneState | None]
    lane: int
    rows: int
    used: int
    counts: RecordCounts


class BatchCutter:
    def __init__(self, config: DataConfig, split: str, cursor: Cursor, shard: RankShare) -> None:
        self._config, self._split, self._shard = config, split, shard
        self.epoch: int = cursor["epoch"]
        self._lanes = len(cursor["lanes"])
        self._counts = counts_at(cursor)
        self._resume_row: int = cursor["row"]
        self._gave_batch = any(state != {} for state in cursor["lanes"]) or cursor["row"] > 0
        self._held: deque[_HeldChunk] = deque()
        self._rows = 0
        self._next_number = 0
        self._ended = False

    def add(
        self, number: int, lanes: list[LaneState | None], lane: int, rows: int, counts: RecordCounts
    ) -> None:
        """Take the next chunk, which `lane` gave when the lanes' states were `lanes`."""
        used, self._resume_row = self._resume_row, 0
        if used > rows:
            raise InputError("the saved position belongs to other data or other settings; start a new run")
        if not used and self.epoch == 0:
            self._counts = counted(self._counts, counts, self._split, self._config)
        elif not used:
            self._counts += RecordCounts(counts=counts.of_mix)
        if rows > used:
            self._held.append(_HeldChunk(number, lanes, lane, rows, used, self._counts))
            self._rows += rows - used
        self._next_number = number + 1

    def end_epoch(self) -> None:
        self._ended = True
        check_mostly_good(self._counts, self._split, self._config)
        report = {key: value for key, value in self._counts.report().items() if key != "bad_records"}
        if self.epoch == 0 and report:
            lost_data = report.keys() - {*MIX_FIGURES.values()}
            announce(Event(f"the {self._split} data has {report}", "warning" if lost_data else None), log)

    def cut(self) -> Cut | None:
        """The next batch, or None if that takes another chunk or the end of the epoch."""
        size = self._round_size(self._rows)
        if not size:
            if self._ended:
                self._begin_next_epoch()
            return None
        rank, ranks = self._shard
        self._take(size * rank // ranks)
        parts = self._take(size * (rank + 1) // ranks - size * rank // ranks)
        self._take(size - size * (rank + 1) // ranks)
        self._gave_batch = True
        if self._ended and not self._round_size(self._rows):
            cursor = make_cursor(self.epoch, [None] * self._lanes, 0, 0, self._counts)
            return Cut(parts, self.epoch, cursor, self._next_number)
        last = self._last
        cursor = make_cursor(self.epoch, last.lanes, last.lane, last.used, last.counts)
        return Cut(parts, self.epoch, cursor, self._held[0].number)

    def _round_size(self, rows: int) -> int:
        """How many of `rows` the ranks take next, between them."""
        ranks = self._shard.ranks
        full = self._config.batch_size * ranks
        least = full if self._config.drop_last else ranks
        if rows >= full + least:
            return full
        if not self._ended or rows < least:
            return 0
        if self._config.drop_last or self._config.batch_size == 1:
            return full
        return rows if rows <= full else rows - ranks

    def _take(self, rows: int) -> list[ChunkRows]:
        parts = []
        self._rows -= rows
        while rows:
            held = self._last = self._held[0]
            count = min(rows, held.rows - held.used)
            parts.append(ChunkRows(held.number, held.used, held.used + count))
            held.used += count
            rows -= count
            if held.used == held.rows:
                self._held.popleft()
        return parts

    def _begin_next_epoch(self) -> None:
        if not self._gave_batch:
            raise shortage(self._config, self._split, self._rows, self._counts, self._shard.ranks)
        if self._rows and not self._config.drop_last:
            warn(f"leaving out the epoch's last {self._rows} rows: too few to give every rank one", log)
        self._held.clear()
        self._rows, self._ended, self._gave_batch = 0, False, False
        self.epoch += 1


def counted(so_far: RecordCounts, chunk: RecordCounts, split: str, config: DataConfig) -> RecordCounts:
    """With a chunk that is read for the first time. Its bad records are reported, and too many refused."""
    report_faults(chunk, config.on_bad_record)
    if (counts := so_far + chunk).records >= _ENOUGH_TO_JUDGE:
        check_mostly_good(counts, split, config)
    return counts


def shortage(config: DataConfig, split: str, rows: int, counts: RecordCounts, ranks: int = 1) -> InputError:
    if not rows:
        details = "".join(f", {n:,} {key}" for key, n in counts.report().items() if isinstance(n, int))
        return InputError(
            f"the {split} data gives no rows ({counts.records:,} records{details}); check its files, and any "
            "filter, max_length, split_column or held-out fraction"
        )
    batch = f"one batch of {config.batch_size}" if ranks == 1 else f"a batch on each of {ranks} ranks"
    fix = "Add data, or lower batch_size or max_length"
    return InputError(f"the {split} data is too short for {batch}: it gives {rows} rows. {fix}")
