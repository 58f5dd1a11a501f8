"""How fast a run has gone over its last few seconds, and how long it has left."""

import math
import statistics
from collections import deque

from paceline.base.values import Json
from paceline.config.train import TrainConfig

_RATE_SECONDS = 15.0
_OUTLIER_FACTOR = 10


class Throughput:
    def __init__(self, train: TrainConfig) -> None:
        self._train = train
        self._recent: deque[Json] = deque()
        self._step_seconds: deque[float] = deque(maxlen=200)
        self._steps_per_epoch: float | None = None
        self._total_steps: int | None = None

    @property
    def line(self) -> Json:
        """The newest line of the metrics, if there has been one."""
        return self._recent[-1] if self._recent else {}

    @property
    def unit(self) -> str:
        return "tokens" if self.line.get("tokens") else "batches"

    def observe(self, line: Json, total_steps: int | None = None) -> None:
        self._total_steps = total_steps
        if self._recent and line["step"] <= self.line["step"]:
            self._recent.clear()
        if self._recent and line["seconds"] > self.line["seconds"]:
            self._step_seconds.append(
                (line["seconds"] - self.line["seconds"]) / (line["step"] - self.line["step"])
            )
        if self._recent and line["epoch"] > self.line["epoch"]:
            self._steps_per_epoch = line["step"] / line["epoch"]
        self._recent.append(line)
        while len(self._recent) > 2 and line["seconds"] - self._recent[0]["seconds"] > _RATE_SECONDS:
            self._recent.popleft()

    def rate(self, figure: str) -> float | None:
        """By how much a figure grows in a second."""
        if not self._recent or (seconds := self.line["seconds"] - self._recent[0]["seconds"]) <= 0:
            return None
        return float((self.line[figure] - self._recent[0][figure]) / seconds)

    def total_steps(self) -> int | None:
        """With `tokens` it is an estimate, and with `epochs` one that is known once the first has ended."""
        by_epochs = round((self._train.epochs or 0) * (self._steps_per_epoch or 0))
        tokens = self.line.get("tokens")
        by_tokens = tokens and math.ceil((self._train.tokens or 0) * self.line["step"] / tokens)
        return min(filter(None, (self._train.steps, self._total_steps, by_epochs, by_tokens)), default=None)

    def seconds_left(self) -> float | None:
        """The steps that a fault has held up are no guide to those ahead."""
        if not (total := self.total_steps()) or not self._step_seconds:
            return None
        longest = _OUTLIER_FACTOR * statistics.median_low(self._step_seconds)
        pace = statistics.fmean(each for each in self._step_seconds if each <= longest)
        return float(max(total - self.line["step"], 0) * pace)
