"""A look at the weights between two steps: a pass over each held-out split, and then a sample. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from paceline.config.data import Split
from paceline.data.feed.batch_info import BatchInfo
from paceline.data.splits.held_out_parts import HeldOutPart
from paceline.model.metrics import Combined, combine_sources
from paceline.wire.messages.training import Done, Figures, Task
from paceline_coordinator.protocol.actions import Action, Validate, WriteSample
from paceline_coordinator.protocol.batch_dealer import DealerProtocol


class Validation:
    def __init__(
        self,
        dealer: DealerProtocol,
        step: int,
        parts: Sequence[HeldOutPart],
        *,
        previews: bool,
        is_last: bool,
        wants_test: Callable[[Combined], bool],
    ) -> None:
        """`wants_test` is given the figures of the validation split."""
        self.results: dict[Split, Combined] = {}
        self.is_last = is_last
        self._dealer, self._step, self._previews = dealer, step, previews
        self._parts, self._wants_test = list(parts), wants_test
        self._batches: dict[str | None, list[Figures]] = defaultdict(list)
        """Of the split in hand, by source."""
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
        return not (self._parts or self._out)

    def offer(self, batch: BatchInfo | None) -> None:
        """None ends the split."""
        if batch:
            place = {"step": self._step, "index": self._dealt, "number": self._dealt}
            self._add(Task(kind="validate", **place, batches=(batch.ref,)))
        self._is_offering = batch is not None

    def on_message(self, done: Done) -> None:
        self._out -= 1
        if self._parts:
            self._batches[self._parts[0].source] += done.figures
        if done.sample:
            self._actions.append(WriteSample(self._step, done.sample))

    def advance(self) -> list[Action]:
        if self._parts and not (self._is_offering or self._out):
            split = self._parts.pop(0).split
            if not any(part.split == split for part in self._parts):
                self.results[split] = combine_sources(self._batches, f"the {split} data")
                self._batches, self._dealt = defaultdict(list), 0
            self._begin_next()
        actions, self._actions = self._actions, []
        return actions

    def _begin_next(self) -> None:
        if (
            self._parts
            and self._parts[0].split == "test"
            and not self._wants_test(self.results.get("validation", {}))
        ):
            self._parts = []
        if self._parts:
            self._is_offering = True
            self._actions.append(Validate(self._parts[0]))
        elif self._previews:
            self._add(Task(kind="sample", step=self._step, index=0))

    def _add(self, task: Task) -> None:
        self._dealer.add(task)
        self._dealt, self._out = self._dealt + 1, self._out + 1
