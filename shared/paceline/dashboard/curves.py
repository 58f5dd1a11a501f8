"""A run's metrics.jsonl as curves of bounded size, however long the run.

Steps are pooled in buckets that keep their mean, lowest and highest value, so no spike is lost. A bucket
doubles in width whenever there would be too many. The file is read once, by pyarrow, which leaves the
interpreter free meanwhile; after that only its new lines are, and the lines of a range that is zoomed into.
"""

import bisect
import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from paceline.base.values import Json
from paceline.checkpoint.run_folder import METRICS
from paceline.storage.folder import Folder

Floats = NDArray[np.float64]

_BLOCK_BYTES = 2 << 20
_MOST_BUCKETS = 8192
_MOST_STEPS_REREAD = 100_000
_COUNT, _STEPS, _SUM, _LOW, _HIGH = range(5)
_TOTALS = ("seconds", "tokens", "batches", "epoch", "records")


class Buckets:
    def __init__(self) -> None:
        self.width = 1
        self.first_step = self.last_step = 0
        self.series: dict[str, Floats] = {}
        """For each figure, five rows with a column for each bucket that has a value."""

    def add(self, columns: Mapping[str, Floats]) -> None:
        steps = columns["step"]
        self.first_step, self.last_step = self.first_step or int(steps[0]), int(steps[-1])
        while self.last_step - self.first_step >= self.width * _MOST_BUCKETS:
            self.width *= 2
            self.series = {name: _pool(each, self.width) for name, each in self.series.items()}
        for name, values in columns.items():
            if name != "step" and (known := np.isfinite(values)).any():
                new = np.stack([np.ones(known.sum()), steps[known], *[values[known]] * 3])
                old = self.series.get(name, np.empty((5, 0)))
                self.series[name] = np.hstack([old[:, :-1], _pool(np.hstack([old[:, -1:], new]), self.width)])

    def downsample(self, first: int, last: int, points: int) -> Json:
        width = self.width * max(-(-(last - first + 1) // (points * self.width)), 1)
        pooled = {name: _pool(_within(each, first, last), width) for name, each in self.series.items()}
        pooled = {name: each for name, each in pooled.items() if each.size}
        if "seconds" not in pooled:
            return {"width": width, "unit": "batches", "series": {}}
        seconds = self.series["seconds"]
        series = {
            name: {"step": _steps(each), "mean": _means(each), "low": each[_LOW], "high": each[_HIGH]}
            for name, each in pooled.items()
            if name not in _TOTALS
        }
        unit = "tokens" if "tokens" in pooled and pooled["tokens"][_HIGH].any() else "batches"
        series["throughput"] = _rate(pooled[unit], pooled["seconds"])
        for each in series.values():
            each["seconds"] = np.interp(each["step"], _steps(seconds), _means(seconds))
        return {"width": width, "unit": unit, "series": series}


class Curves:
    """It blocks, and is for one thread at a time."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._reset()

    def refresh(self, unpublished: Iterable[Json] = ()) -> None:
        """Read the file's new lines, and then add those that have not been uploaded yet."""
        while self._read_block():
            pass
        lines = [orjson.dumps(line) for line in unpublished if line["step"] > self._last_stored_step]
        self._shown = self._buckets
        if lines:
            self._shown = copy.copy(self._buckets)
            self._shown.series = dict(self._buckets.series)
            self._shown.add(_parse(b"\n".join(lines)))

    def downsample(self, first: int | None, last: int | None, points: int) -> Json:
        buckets, last_step = self._shown, self._shown.last_step
        first, last = max(first or 1, 1), min(last or last_step, last_step)
        is_coarse = buckets.width > max((last - first + 1) / points, 1)
        if is_coarse and 0 <= last - first < _MOST_STEPS_REREAD and last <= self._last_stored_step:
            buckets = self._reread(first, last)
        return {"last_step": last_step, **buckets.downsample(first, last, points)}

    @property
    def _last_stored_step(self) -> int:
        return self._buckets.last_step

    def _reset(self) -> None:
        self._shown = self._buckets = Buckets()
        self._offset, self._last_line = 0, b""
        self._blocks: list[tuple[int, int]] = []
        """The step at some offsets of the file."""

    def _read_block(self) -> bool:
        """Whether there may be more. The last line is read again, to notice a rollback."""
        start = self._offset - len(self._last_line)
        data = self._folder.read(METRICS, start, self._offset + _BLOCK_BYTES) or b""
        if not data.startswith(self._last_line):
            self._reset()
            return True
        data = data[len(self._last_line) : data.rfind(b"\n") + 1]
        if not data:
            return False
        if columns := _parse(data):
            if not self._blocks or self._offset - self._blocks[-1][1] >= _BLOCK_BYTES // 2:
                self._blocks.append((int(columns["step"][0]), self._offset))
            self._buckets.add(columns)
        self._offset += len(data)
        self._last_line = data[data.rfind(b"\n", 0, -1) + 1 :]
        return len(data) > _BLOCK_BYTES // 2

    def _reread(self, first: int, last: int) -> Buckets:
        steps = [step for step, _ in self._blocks]
        offsets = [offset for _, offset in self._blocks] + [self._offset]
        start, stop = offsets[max(bisect.bisect(steps, first) - 1, 0)], offsets[bisect.bisect(steps, last)]
        buckets = Buckets()
        columns = _parse(self._folder.read(METRICS, start, stop) or b"")
        if columns and (wanted := (first <= columns["step"]) & (columns["step"] <= last)).any():
            buckets.add({name: values[wanted] for name, values in columns.items()})
        return buckets


def _parse(data: bytes) -> dict[str, Floats]:
    """A column for each figure, with NaN where a line lacks it. Damaged lines are passed over."""
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
        columns = {name: _floats(table[name]) for name in table.column_names}
    except pa.ArrowException:
        columns = _parse_line_by_line(data)
    if "step" not in columns or not (known := np.isfinite(columns["step"])).any():
        return {}
    return {name: values[known] for name, values in columns.items()}


def _floats(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False), np.float64)


def _parse_line_by_line(data: bytes) -> dict[str, Floats]:
    lines: list[Json] = []
    for line in data.splitlines():
        with suppress(orjson.JSONDecodeError, AttributeError):
            lines.append({k: v for k, v in orjson.loads(line).items() if isinstance(v, int | float)})
    names = {name for line in lines for name in line}
    return {name: np.array([line.get(name, np.nan) for line in lines], np.float64) for name in names}


def _steps(buckets: Floats) -> Floats:
    return buckets[_STEPS, :] / buckets[_COUNT, :]


def _means(buckets: Floats) -> Floats:
    return buckets[_SUM, :] / buckets[_COUNT, :]


def _within(buckets: Floats, first: int, last: int) -> Floats:
    steps = _steps(buckets)
    return buckets[:, steps.searchsorted(first) : steps.searchsorted(last, "right")]


def _pool(buckets: Floats, width: int) -> Floats:
    starts = np.flatnonzero(np.diff((_steps(buckets) - 1) // width, prepend=-np.inf))
    sums = np.add.reduceat(buckets[:_LOW], starts, axis=1)
    low, high = np.minimum.reduceat(buckets[_LOW], starts), np.maximum.reduceat(buckets[_HIGH], starts)
    return np.ascontiguousarray(np.vstack([sums, low, high]))


def _rate(total: Floats, seconds: Floats) -> dict[str, Floats]:
    """From the end of each bucket to the end of the next."""
    gained = np.diff(np.interp(_steps(seconds), _steps(total), total[_HIGH]))
    taken = np.diff(seconds[_HIGH])
    rate = gained[taken > 0] / taken[taken > 0]
    return {"step": _steps(seconds)[1:][taken > 0], "mean": rate, "low": rate, "high": rate}
