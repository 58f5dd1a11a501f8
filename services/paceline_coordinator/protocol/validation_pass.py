"""A look at the weights between two steps: a pass over each held-out split, and then a sample. No I/O."""

from collections.abc import Sequence

from paceline.config.data import Split
from paceline.data.feed.batch_info import BatchInfo
from paceline.model.metrics import Combined, combine
from paceline.wire.messages.training import Done, Figures, Task
from paceline_coordinator.protocol.actions import Action, Validate, WriteSample
from paceline_coordinator.protocol.batch_dealer import Dealing


class Validation:
    def __init__(
        self, dealer: Dealing, step: int, splits: Sequence[Split], *, previews: bool, is_last: bool
    ) -> None:
        self.results: dict[Split, Combined] = {}
        self.is_last = is_last
        self._dealer, self._step, self._previews = dealer, step, previews
        self._splits = list(splits)
        self._batches: list[Figures] = []
        self._dealt = self._out = 0
        self._is_offering = False
        self._actions: list[Action] = []
        self._begin_next()

    @property
    def is_waiting(self) -> bool:
        """For trainers."""
        return self._out > 0

    @property
    def is_complete(self) -> bool:
        return not (self._splits or self._out)

    def offer(self, batch: BatchInfo | None) -> None:
        """None ends the split."""
        if batch:
            place = {"step": self._step, "index": self._dealt, "number": self._dealt}
            self._add(Task(kind="validate", **place, batches=(batch.ref,)))
        self._is_offering = batch is not None

    def hear(self, done: Done) -> None:
        self._out -= 1
        self._batches += done.figures
        if done.sample:
            self._actions.append(WriteSample(self._step, done.sample))

    def advance(self) -> list[Action]:
        if self._splits and not (self._is_offering or self._out):
            split = self._splits.pop(0)
            self.results[split] = combine(self._batches, f"the {split} data")
            self._begin_next()
        actions, self._actions = self._actions, []
        return actions

    def _begin_next(self) -> None:
        self._batches, self._dealt = [], 0
        if self._splits:
            self._is_offering = True
            self._actions.append(Validate(self._splits[0]))
        elif self._previews:
            self._add(Task(kind="sample", step=self._step, index=0))

    def _add(self, task: Task) -> None:
        self._dealer.add(task)
        self._dealt, self._out = self._dealt + 1, self._out + 1
