"""Deals to the ranks of `allreduce` mode, which must all do the same kind of work at once. No I/O.

Its rules:
- Tasks go out together, one for each rank in order, when every rank is idle. Spares fill the gaps.
- Nothing is dealt twice: a rank that drops its task has broken the group.
"""

from collections import deque

from paceline.bus.membership import Membership
from paceline.wire.message import Outgoing
from paceline.wire.messages.training import Answer, Deal, Done, Dropped, JobPlan, Task
from paceline_coordinator.protocol.actions import GroupBroken
from paceline_coordinator.protocol.dealer import RESEND_SECONDS


class GroupDealer:
    def __init__(self, plan: JobPlan, coordinator: str) -> None:
        self._plan, self._coordinator = plan, coordinator
        self._waiting: deque[Task] = deque()
        self._held: dict[str, Deal] = {}
        self._serial, self._sent = 0, 0.0

    def add(self, task: Task) -> None:
        self._waiting.append(task)

    def hear(self, answer: Answer, now: float) -> Task | None:
        deal = self._held.get(answer.trainer)
        if deal is None or (answer.generation, answer.serial) != (self._plan.generation, deal.serial):
            return None
        if isinstance(answer, Dropped):
            raise GroupBroken(f"{answer.trainer} dropped {deal.task}: {answer.reason}")
        del self._held[answer.trainer]
        return None if deal.task.spare and isinstance(answer, Done) else deal.task

    def deal(self, membership: Membership, now: float) -> list[Outgoing]:
        if self._waiting and not self._held:
            spare = self._waiting[0].model_copy(update={"spare": True})
            self._serial += 1
            for rank in self._plan.ranks:
                task = self._waiting.popleft() if self._waiting else spare
                self._held[rank] = Deal(
                    plan=self._plan, coordinator=self._coordinator, serial=self._serial, task=task
                )
        elif now - self._sent < RESEND_SECONDS:
            return []
        self._sent = now
        return [Outgoing(rank, deal) for rank, deal in self._held.items()]
