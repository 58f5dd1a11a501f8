"""The trainer of `geo` mode: it takes a round's steps on its own copy, and pushes how far they have led.

Its optimizer's state stays here from round to round, as in DiLoCo, and is in no checkpoint.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from paceline.base.errors import JobError
from paceline.config.job import TrainerJob
from paceline.model.replica import Parts
from paceline.model.sparse_tables import ReadRows
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.tables.dense.layout import Layout
from paceline.tables.dense.tensor_state import TensorState
from paceline.tables.sparse.gradients import RowGradients
from paceline.wire.messages.training import Deal, Figures, JobPlan
from paceline_trainer.gradient_norm import gradient_norm
from paceline_trainer.modes.base import TaskResult
from paceline_trainer.modes.synchronous import Gradient, SyncTrainer
from paceline_trainer.recipe_thread import RecipeThread
from paceline_trainer.shard_client import ShardClient

if TYPE_CHECKING:
    from paceline_trainer.modes.geo_table import LocalTable


class GeoTrainer(SyncTrainer):
    can_view = False

    def __init__(self, service: Service, job: TrainerJob, thread: RecipeThread) -> None:
        super().__init__(service, job, thread)
        self._optimizers: TensorState | None = None
        self._rows_of: int | None = None
        """The step whose rows the local tables know."""

    async def _train(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        task, train = deal.task, deal.plan.train
        await self._pull(shards, task.step)
        with span("pull", task.step + 1):
            await self._catch_up_tables(shards, task.step)
        with span("compute", task.step + 1):
            figures, rows = await self._run(shards, task.step, self._take_steps, deal, batches)
        whole = figures[-1].model_copy(update={"weight": sum(batch.weight for batch in figures)})
        narrow = None if train.delta_dtype == "float32" else train.delta_dtype
        await self._push(
            deal, shards, Gradient(whole, (), rows), index=task.index, count=task.count, narrow=narrow
        )
        return TaskResult(tuple(figures))

    async def _connect(self, plan: JobPlan, step: int) -> ShardClient:
        self._rows_of = None
        return await super()._connect(plan, step)

    def _shards_layout(self, plan: JobPlan) -> Layout:
        return self._replica.layout  # The shards step by SGD.

    async def _pull(self, shards: ShardClient, step: int) -> bool:
        """The model has moved on from the pulled weights, whether or not there are new ones."""
        await super()._pull(shards, step)
        return True

    @cached_property
    def _tables(self) -> dict[str, "LocalTable"]:
        if not (specs := self._replica.description.tables):
            return {}
        from paceline_trainer.modes.geo_table import (
            LocalTable,  # numba takes a second that most jobs can save.
        )

        return {spec.name: LocalTable(spec, self._job.rule_files) for spec in specs}

    async def _catch_up_tables(self, shards: ShardClient, step: int) -> None:
        since, self._rows_of = self._rows_of, step
        if since != step:
            for name, table in (await self._thread.run(lambda: self._tables)).items():
                changes = None if since is None else await shards.pull_changes(step, name, since)
                await self._thread.run(table.catch_up, changes)

    def _take_steps(
        self, deal: Deal, batches: Sequence[Parts], read: ReadRows
    ) -> tuple[list[Figures], dict[str, RowGradients]]:
        replica, tables, figures = self._replica, self._tables, []
        self._optimizers = self._optimizers or replica.tensor_state(deal.plan)
        self._buffers.load(parameters=True)
        for table in tables.values():
            table.begin(read)
        for offset, parts in enumerate(batches):
            replica.model.zero_grad()
            replica.begin(deal.task, offset, lambda name, *rest: tables[name].read(*rest))
            figures.append(replica.learn(parts))
            if not math.isfinite(figures[-1].values["loss"]):
                return figures, {}
            self._step(self._optimizers, deal.plan, deal.task.step + offset + 1)
        self._buffers.write_change()
        return figures, {name: change for name, table in tables.items() if (change := table.change())}

    def _step(self, optimizers: TensorState, plan: JobPlan, step: int) -> None:
        rows, scale = self._replica.recipe.tables.gradients(), 1.0
        for parameter in self._replica.model.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        if plan.optimizer.clip_norm:
            dense = [each.grad for each in self._replica.model.parameters() if each.grad is not None]
            if not math.isfinite(norm := gradient_norm(dense, rows)):
                raise JobError(
                    f"the gradient is not finite in step {step}. Lower optimizer.lr, or check the data."
                )
            scale = plan.optimizer.clip_scale(norm)
        optimizers.step(lr_factor := plan.optimizer.lr_factor(step), scale)
        for name, gradients in rows.items():
            self._tables[name].step(gradients.times(scale), lr_factor)
