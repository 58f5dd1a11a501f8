"""Gives a generation of `allreduce` mode its group of trainers, which always starts from a checkpoint.

Shards hold only the sparse tables. A model that has none uses no shard.
"""

import logging
import time

from paceline.base.tasks import together
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.wire.messages.group import Join, Joined, Muster, Mustered
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Position, ShardState
from paceline.wire.messages.training import JobPlan
from paceline_coordinator.protocol.actions import GroupBroken
from paceline_coordinator.shard_assignment import Seating

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20.0
"""How long the group waits for trainers that are expected, before it forms without them."""


class GroupSeating(Seating):
    @property
    def _shards_wanted(self) -> int:
        return self._context.shards_wanted if self._run.tables else 0

    def _survivors(self, states: list[ShardState], committed: int) -> None:
        return None

    async def _plan(self, shards: list[ShardState]) -> JobPlan:
        plan = await super()._plan(shards)
        return plan.model_copy(update={"ranks": tuple(await self._muster())})

    async def _initialize(self, plan: JobPlan) -> None:
        """Each rank has built the first values itself."""

    async def _fill(self, plan: JobPlan, position: Position, stored: Stored | None) -> None:
        order = Join(plan=plan, coordinator=self._context.service.member, position=position, stored=stored)

        async def join(rank: str) -> None:
            answer = await self._context.ask(rank, order, Joined)
            if answer.damage:
                raise DamagedCheckpoint(answer.damage)
            if answer.problem:
                raise GroupBroken(f"{rank} could not join the group: {answer.problem}")

        await together(super()._fill(plan, position, stored), *map(join, plan.ranks))
        log.info("%d trainers form the group, under %s", len(plan.ranks), plan.train.parallel.upper())

    async def _muster(self) -> list[str]:
        """Each change of size costs a checkpoint, and a smaller group may not hold the model. So it waits."""
        context, job = self._context, self._run.job
        most, began = job.train.batches_per_step, time.monotonic()
        answers: dict[str, Mustered] = {}
        while True:
            await context.dismiss_leaving(self._generation)
            if not (ready := context.membership.working("trainer")):
                ready, began = await context.membership.wait_for("trainer"), time.monotonic()
            for trainer in [each for each in ready if each not in answers]:
                answers[trainer] = await context.ask(trainer, Muster(), Mustered)
            coming = [beat for beat in context.membership.live("trainer") if not beat.leaving]
            expected = context.ranks_expected or job.replicas.trainer or 1
            wanted = min(max(expected, len(coming), *(answers[each].world or 0 for each in ready)), most)
            if len(ready) >= wanted or time.monotonic() - began > _PATIENCE_SECONDS:
                context.ranks_expected = min(len(ready), most)
                return sorted(ready, key=lambda each: answers[each].rank or 0)[:most]
            await context.membership.changed(1)
