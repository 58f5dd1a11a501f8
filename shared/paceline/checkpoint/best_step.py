"""`train.keep_best`: the step whose validation was best so far. It follows from the metrics alone."""

from collections.abc import Iterable, Mapping
from typing import Self

from paceline.base.errors import InputError, suggest
from paceline.base.values import Json
from paceline.checkpoint.metrics_log import read_metrics
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.train import TrainConfig
from paceline.wire.messages.shards import Position


class BestStep:
    def __init__(self, train: TrainConfig, lines: Iterable[Json] = ()) -> None:
        self._train = train
        self._name = (train.keep_best or "").removeprefix("validation_")
        self._bests: list[Json] = []
        """The lines that have beaten all before them."""
        self._validations_since = 0
        for line in lines if self._name else ():
            self.add(line)

    @classmethod
    def of(cls, folder: RunFolder, train: TrainConfig) -> Self:
        """A fork has no checkpoint of its parent's steps, and so those do not count."""
        first = parent.step if (parent := folder.read_parent()) else 0
        return cls(train, (line for line in read_metrics(folder.files) if line["step"] > first))

    @property
    def line(self) -> Json | None:
        return self._bests[-1] if self._bests else None

    @property
    def step(self) -> int | None:
        return self.line["step"] if self.line else None

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self._train.patience and self._validations_since >= self._train.patience)

    def is_beaten_by(self, figures: Mapping[str, float | None]) -> bool:
        if not (self._name and figures):
            return False
        if self._name not in figures:
            choice = suggest(self._name, figures)
            raise InputError(f"train.keep_best: a validation has no figure {self._name!r}. {choice}")
        if (value := figures[self._name]) is None or self.line is None:
            return value is not None
        best: float = self.line[f"validation_{self._name}"]
        return value < best if self._train.best_direction == "lowest" else value > best

    def add(self, line: Json) -> None:
        if figures := figures_in(line, "validation"):
            self._validations_since += 1
            if self.is_beaten_by(figures):
                self._bests, self._validations_since = [*self._bests, line], 0

    def steps_to_keep(self, position: Position) -> list[int]:
        """The best, and the one that would be so again if a failed audit sent the run back."""
        steps = [line["step"] for line in self._bests]
        verified = min(position.verified.values(), default=position.step)
        return [*steps[-1:], *[step for step in steps if step <= verified][-1:]]


def figures_in(line: Json, split: str) -> Json:
    prefix = f"{split}_"
    return {name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)}
