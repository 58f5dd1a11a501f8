"""The updates of `sync` mode: rounds, each of which waits for all of its batches. No I/O.

A round is one step. Its batches are cut into tasks, one for each, which any trainer may compute.
The update is due when all are done, and every holder has folded them.
"""

import math
from itertools import accumulate, chain, pairwise

from paceline.base.values import Json
from paceline.bus.membership import Membership
from paceline.config.train import TrainConfig
from paceline.data.feed.batch_info import BatchInfo
from paceline.data.order.cursor import ends_epoch
from paceline.model.metrics import exact_sum
from paceline.wire.messages.data import BatchRef
from paceline.wire.messages.shards import Apply, Folded, Position
from paceline.wire.messages.training import Done, Figures, JobPlan, Task
from paceline_coordinator.protocol.batch_dealer import DealerProtocol
from paceline_coordinator.protocol.loss_scale import loss_scale_at, with_next_scale
from paceline_coordinator.protocol.step_checks import ComputedBatch, StepChecks
from paceline_coordinator.protocol.update_policy import Update, UpdatePolicy


class RoundUpdates(UpdatePolicy):
    def __init__(
        self, plan: JobPlan, dealer: DealerProtocol, position: Position, now: float, *, pauses: bool
    ) -> None:
        super().__init__(plan, dealer, position, now, pauses=pauses)
        self._dealt_up_to, self._dealt_batches = position.step, 0
        self._last_batch: BatchInfo | None = None
        self._done: list[Done | None] = []
        self._folded: dict[str, Folded] = {}
        self._dealt: list[Task] = []
        self._checks = StepChecks(plan, dealer) if plan.train.has_common_weights else None
        self._passed: Json | None = None
        """What the checks add to the position, once the round has passed them."""

    @staticmethod
    def was_cut_short(position: Position, train: TrainConfig) -> bool:
        return bool(
            position.batches % train.batches_per_step and position.cursor and ends_epoch(position.cursor)
        )

    @property
    def wants_batch(self) -> bool:
        left = 0 if self._is_long_enough else (self._train.steps or math.inf) - self._dealt_up_to
        steps = min(self._train.round_steps, left)
        is_whole = self._is_used_up or (self._offered and self._offered[-1].ends_step)
        return not is_whole and len(self._offered) < steps * self._train.batches_per_step

    @property
    def is_computing(self) -> bool:
        return bool(self._done)

    @property
    def is_next_step_short(self) -> bool:
        waiting = len(self._offered) if not self._done else self._dealt_batches
        return self._is_used_up and 0 < waiting < self._train.batches_per_step

    def deal(self) -> None:
        if self._done or self.wants_batch or self._is_long_enough or not self._offered:
            return
        tasks = self._tasks(refs := [batch.ref for batch in self._offered])
        scale = loss_scale_at(self._position, self._train)
        self._dealt = [
            task if scale == 1 else task.model_copy(update={"loss_scale": scale}) for task in tasks
        ]
        for task in self._dealt:
            self._dealer.add(task)
        self._dealt_up_to += math.ceil(len(refs) / self._train.batches_per_step)
        self._dealt_batches = len(refs)
        self._done, self._last_batch = [None] * len(tasks), self._offered[-1]
        self._offered.clear()

    def on_message(self, task: Task, done: Done) -> None:
        if self._checks and task.kind == "audit":
            self._checks.on_message(task, done)
        else:
            self._done[task.index] = done

    def check_losses(self, task: Task, done: Done) -> None:
        if not self._checks:
            super().check_losses(task, done)

    def check(self, membership: Membership, now: float) -> None:
        if self._passed is not None or not (self._done and all(self._done)):
            return
        if self._checks and not self._checks.has_begun:
            batches = {
                number: ComputedBatch(task, ref, done.trainer, figures)
                for task, done in zip(self._dealt, filter(None, self._done), strict=True)
                for number, ref, figures in zip(task.numbers, task.batches, done.figures, strict=True)
            }
            is_pushed = all(math.isfinite(each.figures.values["loss"]) for each in batches.values())
            if is_pushed and (self._norm is None):
                return
            norm = self._norm if is_pushed and not self._has_overflowed else None
            self._checks.begin(
                self._position, dict(sorted(batches.items())), norm, now, is_last=self._is_last
            )
        self._passed = self._checks.advance(membership, now) if self._checks else {}

    def on_folded(self, report: Folded) -> None:
        if report.step == self._position.step + 1:
            self._folded[report.shard] = report

    def lacks_fold_of(self, holder: str) -> bool:
        return bool(self._done) and all(self._done) and holder not in self._folded

    def next_update(self, now: float) -> Update | None:
        if self._passed is None or (norm := self._norm) is None:
            return None
        scale = loss_scale_at(self._position, self._train)
        if not (overflowed := self._has_overflowed):
            self._check_norm(norm)
        tasks = [done.figures for done in self._done if done]
        batches = [batch for task in tasks for batch in task]
        after = self._moved(self._last_batch, batches, now).model_copy(
            update={"step": self._dealt_up_to, **self._passed}
        )
        lines = self._lines(after, tasks, norm)
        if self._train.precision == "float16":
            after = with_next_scale(after, scale, overflowed=overflowed)
            lines[-1] |= {"loss_scale": scale, "gradient_norm": None if overflowed else norm}
        self._position = after.model_copy(update={"lines": tuple(lines), "loss": lines[-1]["loss"]})
        self._done, self._folded, self._passed = [], {}, None
        return Update(self._apply(norm, scale), self._last_batch)

    @property
    def _norm(self) -> float | None:
        """Of the round's gradient, once every holder has folded it."""
        if len(self._folded) < len(self._plan.holders):
            return None
        squares = chain.from_iterable(
            self._folded[each].squares.to_numpy().tolist() for each in self._plan.owners
        )
        return math.sqrt(exact_sum(squares)) / loss_scale_at(self._position, self._train)

    @property
    def _has_overflowed(self) -> bool:
        return loss_scale_at(self._position, self._train) > 1 and not math.isfinite(self._norm or 0)

    @property
    def _is_last(self) -> bool:
        """Or may be, if the validation after it can end the run."""
        last, train = self._last_batch, self._train
        tokens = sum(batch.tokens for done in self._done if done for batch in done.figures)
        if self._position.tokens + tokens >= (train.tokens or math.inf):
            return True
        if train.patience and self._dealt_up_to % train.validation_interval == 0:
            return True
        ends_data = last and last.epoch + 1 == self._train.epochs and ends_epoch(last.cursor)
        return bool(
            self._dealt_up_to == self._train.steps or ends_data or (self._is_used_up and not self._offered)
        )

    def _tasks(self, refs: list[BatchRef]) -> list[Task]:
        count, at, tasks = min(self._train.batches_per_step, len(refs)), self._position, []
        sizes = (len(refs[index::count]) for index in range(count))
        for index, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
            place = {"step": at.step, "index": index, "count": count, "number": at.batches + start}
            tasks.append(Task(kind="train", **place, batches=tuple(refs[start:stop])))
        return tasks

    def _lines(self, after: Position, tasks: list[tuple[Figures, ...]], norm: float) -> list[Json]:
        return [self._line(after, list(chain.from_iterable(tasks)), norm)]

    def _apply(self, norm: float, loss_scale: float) -> Apply:
        return Apply(
            generation=self._plan.generation,
            position=self._position,
            skip=not math.isfinite(norm),
            clip_scale=self._plan.optimizer.clip_scale(norm) / loss_scale if math.isfinite(norm) else 1.0,
            lr_factor=self._position.lines[-1]["lr_factor"],
            average_share=self._train.average_share(self._position.step),
        )
