"""`allreduce` mode: a group of trainers, its ranks, holds the dense weights. No I/O.

Its rules:
- The group always starts from a checkpoint. Shards hold only the sparse tables, and with none there are none.
- Each change of size costs a checkpoint, and a smaller group may not hold the model. So the group waits a
  while for the trainers that are expected.
- Tasks go out together, one for each rank in order, when every rank is idle. Spares fill the gaps.
- Nothing is dealt twice: a rank that drops its task has broken the group.
"""

import math
from collections import deque
from collections.abc import Iterable

from paceline.bus.membership import Membership
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.wire.message import Outgoing
from paceline.wire.messages.group import Join, Joined, Muster, Mustered
from paceline.wire.messages.shards import ShardState
from paceline.wire.messages.training import Answer, Deal, Done, Dropped, JobPlan, Task
from paceline_coordinator.protocol.actions import Event, GroupBroken, Regroup
from paceline_coordinator.protocol.dealer import RESEND_SECONDS
from paceline_coordinator.protocol.recovery import Recovery

_GATHER_SECONDS = 20.0
_ABSENT_SECONDS = 5.0
"""How long a rank may be silent before the group goes on without it."""
_REMIND_SECONDS = 10.0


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


class GroupRecovery(Recovery):
    _gathering_since = _reminded_at = math.inf

    def must_hand_over(self) -> bool:
        """Also when a rank is leaving, or there is room for a newcomer."""
        trainers, ranks = self._membership.working("trainer"), self.plan.ranks
        if any(rank in ranks for rank in self._leaving("trainer")):
            self._history.ranks_expected = len(trainers)
            return True
        return super().must_hand_over() or len(ranks) < min(len(trainers), self.plan.train.batches_per_step)

    @property
    def _shards_wanted(self) -> int:
        return self._history.shards_wanted if self._run.tables else 0

    def _survivors(self, states: Iterable[ShardState]) -> list[ShardState]:
        return []

    def _choose_ranks(self, now: float) -> bool:
        if not (ready := self._membership.working("trainer")):
            if not 0 <= now - self._reminded_at < _REMIND_SECONDS:
                self._reminded_at = now
                self._actions.append(Event("waiting for the trainer service"))
            self._gathering_since = math.inf
            return False
        self._gathering_since = min(self._gathering_since, now)
        places = {each: place for each in ready if (place := self._ask(each, Muster(), Mustered))}
        coming = [beat for beat in self._membership.live("trainer") if not beat.leaving]
        expected = self._history.ranks_expected or self._run.job.replicas.trainer or 1
        most = self.plan.train.batches_per_step
        wanted = min(max(expected, len(coming), *(place.world or 0 for place in places.values())), most)
        is_complete = len(ready) >= wanted or now - self._gathering_since > _GATHER_SECONDS
        if len(places) < len(ready) or not is_complete:
            return False
        ranks = sorted(ready, key=lambda each: places[each].rank or 0)[:most]
        self.plan, self._history.ranks_expected = (
            self.plan.model_copy(update={"ranks": tuple(ranks)}),
            len(ranks),
        )
        return True

    def _load(self) -> bool:
        """Each rank has built the first values itself."""
        plan, stored = self.plan, self.restore.stored
        order = Join(plan=plan, coordinator=self._fence.coordinator, position=self.position, stored=stored)
        answers = {rank: self._ask(rank, order, Joined) for rank in plan.ranks}
        for rank, answer in answers.items():
            if answer and answer.damage:
                raise DamagedCheckpoint(answer.damage)
            if answer and answer.problem:
                raise GroupBroken(f"{rank} could not join the group: {answer.problem}")
        return self._load_shards(()) and all(answers.values())

    def _end_loading(self) -> None:
        parallel = self.plan.train.parallel.upper()
        self._actions.append(Event(f"{len(self.plan.ranks)} trainers form the group, under {parallel}"))
        super()._end_loading()
        if not self.restore.checkpoint:
            # A rank that is stuck may still draw random numbers, so the first values cannot be built twice.
            self.committed = -1

    def _watch_holders(self, now: float) -> None:
        super()._watch_holders(now)
        for rank in self.plan.ranks:
            if self._membership.silence(rank) > _ABSENT_SECONDS:
                self._history.ranks_expected = max(len(self.plan.ranks) - 1, 1)
                raise Regroup(f"{rank} is silent")
