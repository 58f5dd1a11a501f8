"""Gives the ranks of `allreduce` mode their batches. They must all do the same kind of work at once. No I/O.

Its rules:
- With N ranks, a step's batches go out in waves of N, so batch i is for rank i modulo N.
- Tasks go out together, one for each rank in order, when every rank is idle. Spares fill the gaps.
- Nothing is dealt twice: a rank that drops its task has broken the group.
"""

from collections import deque
from itertools import zip_longest

from paceline.base.values import Json
from paceline.bus.membership import Membership
from paceline.wire.message import Outgoing
from paceline.wire.messages.data import BatchRef
from paceline.wire.messages.shards import Position
from paceline.wire.messages.training import Answer, Deal, Done, Dropped, Figures, JobPlan, Task
from paceline_coordinator.modes.synchronous import RoundUpdates
from paceline_coordinator.protocol.actions import GroupBroken
from paceline_coordinator.protocol.batch_dealer import RESEND_SECONDS


class WaveUpdates(RoundUpdates):
    def _tasks(self, refs: list[BatchRef]) -> list[Task]:
        ranks, at = len(self._plan.ranks), self._position
        step = Task(
            kind="train", step=at.step, index=0, count=min(ranks, len(refs)), stride=ranks, total=len(refs)
        )
        places = (
            {"index": rank, "number": at.batches + rank, "batches": tuple(refs[rank::ranks])}
            for rank in range(step.count)
        )
        return [step.model_copy(update=place) for place in places]

    def _lines(self, after: Position, tasks: list[tuple[Figures, ...]], norm: float) -> list[Json]:
        in_order = [batch for wave in zip_longest(*tasks) for batch in wave if batch]
        return [self._line(after, in_order, norm)]


class GroupDealer:
    def __init__(self, plan: JobPlan, coordinator: str) -> None:
        self._plan, self._coordinator = plan, coordinator
        self._waiting: deque[Task] = deque()
        self._held: dict[str, Deal] = {}
        self._serial, self._sent = 0, 0.0

    def add(self, task: Task) -> None:
        self._waiting.append(task)

    def on_message(self, answer: Answer, now: float) -> Task | None:
        deal = self._held.get(answer.trainer)
        if deal is None or (answer.generation, answer.serial) != (self._plan.generation, deal.serial):
            return None
        if isinstance(answer, Dropped):
            raise GroupBroken(f"{answer.trainer} dropped {deal.task}: {answer.reason}")
        del self._held[answer.trainer]
        return None if deal.task.spare and isinstance(answer, Done) else deal.task

    def is_busy(self, trainer: str) -> bool:
        return trainer in self._held

    def deal(self, membership: Membership, now: float) -> list[Outgoing]:
        if self._waiting and not self._held:
            spare = self._waiting[0].model_copy(update={"spare": True})
            self._serial += 1
            for rank in self._plan.ranks:
                task = next((each for each in self._waiting if each.trainer in (None, rank)), spare)
                if task is not spare:
                    self._waiting.remove(task)
                self._held[rank] = Deal(
                    plan=self._plan, coordinator=self._coordinator, serial=self._serial, task=task
                )
        elif now - self._sent < RESEND_SECONDS:
            return []
        self._sent = now
        return [Outgoing(rank, deal) for rank, deal in self._held.items()]
