"""The updates of `async`: each batch's gradient is an update of its own, in the order of arrival. No I/O.

Its rules:
- A gradient's staleness is the number of updates between the weights that it was computed on and those that
  it changes. One that is staler than `max_staleness` is not applied, and its batch is dealt again.
- Batches are dealt at most `max_staleness` past the lowest unapplied one. The position's cursor stands
  before that one, and `ahead` lists those beyond it that are applied.
- Every `batches_per_step` updates make a step and share its learning rate, so that lengths and schedules mean
  what they do in `sync`.
- No more batches are dealt than lead up to the next validation, which so finds the weights at rest.
"""

import math
from collections import deque

from paceline.base.values import Json
from paceline.data.feed.batch_info import BatchInfo
from paceline.wire.messages.shards import Apply, Position
from paceline.wire.messages.training import Done, Figures, JobPlan, Task
from paceline_coordinator.protocol.batch_dealer import DealerProtocol
from paceline_coordinator.protocol.update_policy import Update, UpdatePolicy


class AsyncUpdates(UpdatePolicy):
    def __init__(
        self, plan: JobPlan, dealer: DealerProtocol, position: Position, now: float, *, pauses: bool
    ) -> None:
        super().__init__(plan, dealer, position, now, pauses=pauses)
        self._lowest = position.batches - len(position.ahead)
        self._window: deque[BatchInfo] = deque()
        """The batches from the lowest unapplied one on that have been taken up."""
        self._ahead = set(position.ahead)
        self._out = 0
        self._arrived: deque[tuple[Task, Done]] = deque()
        self._discarded = 0

    @property
    def wants_batch(self) -> bool:
        wanted = min(self._batches_until(self._train.steps) - self._out, self._train.batches_per_step)
        return not self._is_used_up and self._fresh_offered < wanted

    @property
    def is_computing(self) -> bool:
        return self._out > 0

    @property
    def is_starved(self) -> bool:
        return self.wants_batch and not self._fresh_offered

    @property
    def has_batch(self) -> bool:
        return bool(self._out or self._fresh_offered)

    def deal(self) -> None:
        step, interval = self._position.step, self._train.validation_interval
        pause = step - step % interval + interval if self._pauses else None
        room = min(self._batches_until(pause), self._batches_until(self._train.steps))
        while self._offered:
            number = self._lowest + len(self._window)
            if number not in self._ahead:
                unapplied = (each for each in range(self._lowest, number) if each not in self._ahead)
                if self._out >= room or number - next(unapplied, number) > self._train.max_staleness:
                    return
                self._out += 1
                refs = (self._offered[0].ref,)
                self._dealer.add(Task(kind="train", step=step, index=number, number=number, batches=refs))
            self._window.append(self._offered.popleft())

    def on_message(self, task: Task, done: Done) -> None:
        self._arrived.append((task, done))

    def next_update(self, now: float) -> Update | None:
        while self._arrived:
            task, done = self._arrived[0]
            if self._position.batches - done.version <= self._train.max_staleness:
                break
            self._arrived.popleft()
            self._discarded += 1
            self._dealer.add(task.model_copy())
        else:
            return None
        is_last = self._out == 1 and not self._fresh_offered
        is_full = len(self._position.open) + 1 >= self._train.batches_per_step
        if is_last and not (is_full or self._is_used_up):
            return None  # Whether a short step ends here is not known yet.
        return self._update(*self._arrived.popleft(), closes=is_full or is_last, now=now)

    @property
    def _fresh_offered(self) -> int:
        """After a resume, some of the offered are for batches that are applied already."""
        first = self._lowest + len(self._window)
        return sum(number not in self._ahead for number in range(first, first + len(self._offered)))

    def _batches_until(self, step: int | None) -> float:
        position = self._position
        return (
            (step - position.step) * self._train.batches_per_step - len(position.open) if step else math.inf
        )

    def _update(self, task: Task, done: Done, *, closes: bool, now: float) -> Update:
        self._check_norm(done.gradient_norm)
        before, spent = self._position, None
        self._out -= 1
        self._ahead.add(task.number)
        while self._window and self._lowest in self._ahead:
            self._ahead.remove(self._lowest)
            self._lowest, spent = self._lowest + 1, self._window.popleft()
        entry = {
            "figures": done.figures[0].model_dump(include={"weight", "values"}),
            "norm": done.gradient_norm,
            "staleness": before.batches - done.version,
            "discarded": self._discarded,
        }
        update = {"ahead": tuple(sorted(self._ahead)), "open": (*before.open, entry)}
        after, self._discarded = self._moved(spent, done.figures, now).model_copy(update=update), 0
        self._position = self._closed(after) if closes else after
        apply = Apply(
            generation=self._plan.generation,
            position=self._position,
            clip_scale=self._plan.optimizer.clip_scale(done.gradient_norm),
            lr_factor=self._plan.optimizer.lr_factor(before.step + 1) / self._train.batches_per_step,
            staged=(done.generation, done.serial),
            oldest=after.batches - self._train.max_staleness,
        )
        return Update(apply, spent)

    def _closed(self, position: Position) -> Position:
        entries, after = position.open, position.model_copy(update={"step": position.step + 1, "open": ()})
        batches = [Figures(**entry["figures"]) for entry in entries]
        line: Json = self._line(after, batches, sum(entry["norm"] for entry in entries) / len(entries))
        line["staleness"] = max(entry["staleness"] for entry in entries)
        line["discarded"] = sum(entry["discarded"] for entry in entries)
        return after.model_copy(update={"lines": (line,), "loss": line["loss"]})
