"""Picks the trainer that a plan calls for. Only its orders tell a process the mode and the device."""

import gc
import logging
from importlib import import_module
from operator import attrgetter
from weakref import WeakSet

from torch import nn

from paceline.base.errors import InputError, MessageError
from paceline.config.job import TrainerJob
from paceline.config.machine import gpus
from paceline.config.resolve import check_sources_unchanged
from paceline.model.placement import Placement
from paceline.service.service import Service
from paceline.wire.messages.admission import Admit, Arithmetic
from paceline.wire.messages.group import Join
from paceline.wire.messages.training import Initialize, JobPlan
from paceline_trainer.modes.allreduce.trainer import AllReduceTrainer
from paceline_trainer.modes.asynchronous import AsyncTrainer
from paceline_trainer.modes.base import Trainer
from paceline_trainer.modes.geo_sgd import GeoTrainer
from paceline_trainer.modes.synchronous import SyncTrainer
from paceline_trainer.recipe_thread import RecipeThread

log = logging.getLogger(__name__)

_KINDS: dict[str, type[Trainer]] = {
    "sync": SyncTrainer,
    "async": AsyncTrainer,
    "geo": GeoTrainer,
    "allreduce": AllReduceTrainer,
}
_fixed_in_a_replica = attrgetter("mode", "parallel", "device", "threads", "precision", "compile")


class TrainerSelector:
    def __init__(self, service: Service, job: TrainerJob, thread: RecipeThread) -> None:
        self.description, self.sources = thread.replica.description, thread.replica.sources
        self.rank: AllReduceTrainer | None = None
        """Once it has been asked into a group."""
        self._service, self._job = service, job
        import_module("torch._dynamo")  # The first optimizer would, for seconds, while its group waits.
        self._unused: RecipeThread | None = thread
        self._current: tuple[object, Trainer] | None = None
        self._in_use: WeakSet[nn.Module] = WeakSet()
        self._retired: WeakSet[nn.Module] = WeakSet()

    def check(self, plan: JobPlan) -> None:
        """Refuse a job whose model is not this trainer's."""
        own = self.description.identity
        if own.settings != plan.model.settings:
            raise InputError(
                "this trainer's seed, [data], [model] or [tables] are not the job's; give it the job's file"
            )
        check_sources_unchanged(own.sources, plan.model.sources)
        own.check_inputs(plan.model)
        if own.tensors != plan.model.tensors:
            raise InputError(
                "this trainer builds other tensors than the run has; check its libraries' versions"
            )

    async def trainer(self, plan: JobPlan) -> Trainer:
        settings = _fixed_in_a_replica(plan.train)
        if self._current is None or self._current[0] != settings:
            self._close()
            thread, self._unused = (
                self._unused or await RecipeThread.build(self._job, plan.train.shards_the_model),
                None,
            )
            thread.replica.description.identity.check_inputs(plan.model)
            kind = _KINDS[plan.train.mode]
            await thread.run(thread.replica.prepare, plan.train)
            _tell_device(thread.replica.placement, plan)
            self._in_use = WeakSet([thread.replica.model])
            self._current = (settings, kind(self._service, self._job, thread))
        return self._current[1]

    async def known_bits(self, order: Admit) -> Arithmetic:
        return await (await self.trainer(order.plan)).known_bits(order)

    async def initialize(self, order: Initialize) -> None:
        if not isinstance(trainer := await self.trainer(order.plan), SyncTrainer):
            raise MessageError("ranks build their first values themselves")
        await trainer.initialize(order)

    async def join(self, order: Join) -> AllReduceTrainer:
        """With a new replica, if the group needs first values that this one has lost."""
        admitted = self.rank.admitted if self.rank else None
        if self.rank and not self.rank.can_join(order):
            self._close()
        if not isinstance(rank := await self.trainer(order.plan), AllReduceTrainer):
            raise MessageError(f"there is no group in {order.plan.train.mode} mode")
        rank.admitted = rank.admitted or admitted
        self.rank = rank
        await rank.join(order)
        if self._retired:  # Its last task has let go of it by now.
            self._free_retired()
        return rank

    def _close(self) -> None:
        if self._current:
            self._current[1].close()
            self._current = self.rank = None
            self._retired |= self._in_use
            self._free_retired()

    def _free_retired(self) -> None:
        """There may be no room for two models, and their hooks form cycles."""
        gc.collect()
        if self._retired:  # A service's frozen objects may keep one. They take half a second to scan.
            gc.unfreeze()
            gc.collect()
            gc.freeze()


def _tell_device(placement: Placement, plan: JobPlan) -> None:
    if plan.train.device == "auto" and not placement.is_cuda and gpus():
        log.warning("computing on the CPU, since this build of torch cannot use the machine's GPUs")
    else:
        log.info("computing on %s", placement.device)
