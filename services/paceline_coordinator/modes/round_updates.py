"""The course of `sync`, `allreduce` and `geo`: rounds, each of which waits for all of its batches. No I/O.

A round is one step, or in `geo` mode `local_steps` of them. Its batches are cut into tasks, each for one
trainer: a single batch in `sync`, a rank's part of the step in `allreduce`, and in `geo` a batch for each
local step. The round's update is due once every task is done, and every holder has folded them all.
"""

import math
from itertools import accumulate, chain, pairwise, zip_longest

from paceline.base.values import Json
from paceline.data.feed.batch_info import BatchInfo
from paceline.model.metrics import exact_sum
from paceline.wire.messages.shards import Apply, Folded, Position
from paceline.wire.messages.training import Done, Figures, JobPlan, Task
from paceline_coordinator.protocol.dealer import Dealing
from paceline_coordinator.protocol.update_policy import Update, UpdatePolicy


class RoundUpdates(UpdatePolicy):
    def __init__(self, plan: JobPlan, dealer: Dealing, position: Position, now: float) -> None:
        super().__init__(plan, dealer, position, now)
        self._is_local = plan.train.mode == "geo"
        self._dealt_up_to, self._dealt_batches = position.step, 0
        self._last_ticket: BatchInfo | None = None
        self._done: list[Done | None] = []
        self._folded: dict[str, Folded] = {}

    @property
    def wants_batch(self) -> bool:
        left = (self._train.steps or math.inf) - self._dealt_up_to
        steps = min(self._train.round_steps, left)
        return not self._is_used_up and len(self._tickets) < steps * self._train.batches_per_step

    @property
    def is_computing(self) -> bool:
        return bool(self._done)

    @property
    def is_next_step_short(self) -> bool:
        waiting = len(self._tickets) if not self._done else self._dealt_batches
        return not self._is_local and self._is_used_up and 0 < waiting < self._train.batches_per_step

    def deal(self) -> None:
        if self._done or self.wants_batch or not self._tickets:
            return
        refs, position = [ticket.ref for ticket in self._tickets], self._position
        count = min(len(self._plan.ranks) or self._train.batches_per_step, len(refs))
        sizes = (len(refs[index::count]) for index in range(count))
        for index, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
            place = {
                "step": position.step,
                "index": index,
                "count": count,
                "number": position.batches + start,
            }
            self._dealer.add(Task(kind="train", **place, batches=tuple(refs[start:stop])))
        self._dealt_up_to += math.ceil(len(refs) / self._train.batches_per_step)
        self._dealt_batches = len(refs)
        self._done, self._last_ticket = [None] * count, self._tickets[-1]
        self._tickets.clear()

    def hear(self, task: Task, done: Done) -> None:
        self._done[task.index] = done

    def hear_fold(self, report: Folded) -> None:
        if report.step == self._position.step + 1:
            self._folded[report.shard] = report

    def lacks_fold_of(self, holder: str) -> bool:
        return bool(self._done) and all(self._done) and holder not in self._folded

    def next_update(self, now: float) -> Update | None:
        if not (self._done and all(self._done)) or len(self._folded) < len(self._plan.holders):
            return None
        squares = chain.from_iterable(report.squares.to_numpy().tolist() for report in self._folded.values())
        self._check_norm(norm := math.sqrt(exact_sum(squares)))
        tasks = [done.figures for done in self._done if done]
        batches = [batch for task in tasks for batch in task]
        after = self._moved(self._last_ticket, batches, now).model_copy(update={"step": self._dealt_up_to})
        lines = (
            self._local_lines(after, tasks, norm) if self._is_local else [self._line(after, batches, norm)]
        )
        self._position = after.model_copy(update={"lines": tuple(lines), "loss": lines[-1]["loss"]})
        self._done, self._folded = [], {}
        apply, optimizer = (
            Apply(generation=self._plan.generation, position=self._position),
            self._plan.optimizer,
        )
        if not self._is_local:  # There, each trainer has clipped and scheduled its own steps.
            scales = {"clip_scale": optimizer.clip_scale(norm), "lr_factor": optimizer.lr_factor(after.step)}
            apply = apply.model_copy(update=scales)
        return Update(apply, self._last_ticket)

    def _local_lines(self, after: Position, tasks: list[tuple[Figures, ...]], norm: float) -> list[Json]:
        """A line for each local step, over all tasks. They share the round's time evenly."""
        at, lines = self._position, []
        seconds = (after.seconds - at.seconds) / (after.step - at.step)
        for across in zip_longest(*tasks):
            batches = [batch for batch in across if batch]
            at = Position(
                step=at.step + 1,
                epoch=after.epoch,
                batches=at.batches + len(batches),
                tokens=at.tokens + sum(batch.tokens for batch in batches),
                seconds=at.seconds + seconds,
            )
            lines.append(self._line(at, batches, None))
        return [*lines[:-1], lines[-1] | {"delta_norm": norm}]
