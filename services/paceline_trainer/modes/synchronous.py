"""The trainer of `sync` mode: pull, compute, push. Those of `async` and `geo` build on it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from paceline.base.tasks import together
from paceline.channel.memory import allocate
from paceline.config.job import TrainerJob
from paceline.model.replica import Parts
from paceline.model.sparse_tables import ReadRows
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.tables.dense.layout import Layout, lay_out
from paceline.tables.sparse.gradients import RowGradients
from paceline.wire.messages.parameters import Push
from paceline.wire.messages.training import Deal, Export, Figures, Initialize, JobPlan, Task
from paceline_trainer.flat_buffers import FlatBuffers
from paceline_trainer.modes.base import TaskResult, Trainer
from paceline_trainer.mutation_check import MutationCheck
from paceline_trainer.overlap.parameter_access import looks_up_parameters
from paceline_trainer.overlap.streamed_pull import StreamedPull
from paceline_trainer.overlap.streamed_push import StreamedPush
from paceline_trainer.recipe_thread import RecipeThread
from paceline_trainer.shard_client import ShardClient, WeightsCopy


class Gradient(NamedTuple):
    """Its dense part lies in the shards' `gradients`."""

    figures: Figures
    unused: tuple[str, ...]
    rows: dict[str, RowGradients]

    @property
    def is_sound(self) -> bool:
        return math.isfinite(self.figures.values["loss"])


class SyncTrainer(Trainer):
    can_view = True
    """Whether the pulled weights stand still while a batch is computed, and the model leaves them alone."""

    def __init__(self, service: Service, job: TrainerJob, thread: RecipeThread) -> None:
        super().__init__(service, job, thread)
        self._views = self.can_view and self._replica.placement.device.type == "cpu"
        self._buffers = FlatBuffers(self._replica, views=self._views)
        self._weights_copy = WeightsCopy(allocate(self._replica.layout.size))
        self._mutation_check = MutationCheck()
        self._looks_up_parameters = looks_up_parameters(self._replica.recipe, self._replica.model)
        self._has_run_a_batch = False
        """The first batch runs on a copy: a write to a shard's read-only memory would be a bare crash."""
        self._loaded: int | None = None
        """The step whose weights the model has."""
        self._averages: dict[str, torch.Tensor] | None = None
        """That step's, once a validation has needed them."""

    async def initialize(self, order: Initialize) -> None:
        values = allocate(self._replica.layout.size)
        await self._thread.run(self._replica.write_first_values, values)
        async with self._connected(order.plan, 0) as shards:
            await shards.write(values, order.only)
        self._disconnect()

    async def _train(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        task, is_first_batch = deal.task, not self._has_run_a_batch
        if shards.buckets:
            push = StreamedPush(shards, task.step, self._replica.placement)
            gradient = await push.during(self._compute(deal, batches[0], shards, push.note_written))
        else:
            gradient = await self._compute(deal, batches[0], shards)
        await self._push(deal, shards, gradient, index=task.index, count=task.count)
        self._has_run_a_batch = True
        if is_first_batch and self._views:
            if not self._weights_copy.has_frozen:
                self._weights_copy = WeightsCopy(
                    allocate(self._replica.layout.size)
                )  # Shared weights need no copy.
            self._disconnect()
        return TaskResult((gradient.figures,))

    async def _compute(
        self, deal: Deal, parts: Parts, shards: ShardClient, on_written: Callable[[str], None] | None = None
    ) -> Gradient:
        step, gradient = deal.task.step, partial(self._gradient, deal.task, parts, on_written=on_written)
        can_stream = self._looks_up_parameters and self._has_run_a_batch and not deal.plan.train.compile
        if can_stream and shards.buckets and self._loaded != step:
            return await self._compute_while_pulling(shards, step, gradient)
        is_new = await self._pull(shards, step)

        def compute(read: ReadRows) -> Gradient:
            self._buffers.load(parameters=is_new)
            with self._mutation_check.checking(wholly=not self._has_run_a_batch), span("compute", step + 1):
                return gradient(read)

        return await self._run(shards, step, compute)

    async def _compute_while_pulling(
        self, shards: ShardClient, step: int, gradient: Callable[[ReadRows], Gradient]
    ) -> Gradient:
        """`MutationCheck` cannot watch weights that are arriving. None of the user's code runs here."""
        pull = StreamedPull(shards, step)

        def compute(read: ReadRows) -> Gradient:
            with span("compute", step + 1), self._buffers.loading_on_access(pull.wait_for):
                return gradient(read)

        try:
            result, _ = await together(self._run(shards, step, compute), pull.run())
        finally:
            pull.end()
        assert result
        self._loaded, self._averages = step, None
        return result

    async def _audit(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        is_new = await self._pull(shards, deal.task.step)

        def audit(read: ReadRows) -> Figures:
            self._buffers.load(parameters=is_new)
            self._replica.begin(deal.task, 0, read)
            return self._buffers.writer.audit(batches[0])

        return TaskResult((await self._run(shards, deal.task.step, audit),))

    async def _validate(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        task, replica = deal.task, self._replica
        is_new = await self._pull(shards, task.step)

        if deal.plan.train.ema_decay and self._averages is None:
            self._averages = await self._thread.run(
                replica.placement.move, await shards.pull_averages(task.step)
            )

        def validate(read: ReadRows) -> TaskResult:
            self._buffers.load(parameters=is_new)
            replica.begin(task, 0, read)
            with self._mutation_check.checking(), replica.with_values(self._averages or {}):
                return TaskResult(*replica.validate(task, batches))

        return await self._run(shards, task.step, validate)

    async def _export(self, order: Export) -> dict[str, bytes]:
        self._has_run_a_batch = False  # An export may merge or convert the weights.
        self._replica.recipe._step = order.step
        self._disconnect()
        async with self._connected(order.plan, order.step) as shards:
            await self._pull(shards, order.step)
            await self._thread.run(lambda: self._buffers.load(parameters=True))
            return await self._run(shards, order.step, self._replica.export)

    async def _connect(self, plan: JobPlan, step: int) -> ShardClient:
        has_frozen = plan.frozen == self._replica.description.frozen
        in_place, self._loaded = self._views and self._has_run_a_batch, None
        shards = self._shards = ShardClient(
            plan,
            self._shards_layout(plan),
            self._weights_copy,
            in_place=in_place,
            wants_frozen=not has_frozen,
        )
        await shards.connect(self._service, step)
        await self._thread.run(
            self._buffers.bind, shards.weights(), self._weights_copy.memory, shards.gradients.memory
        )
        if self.can_view:
            shared, named = shards.shared_weights(), self._replica.model.named_parameters()
            await self._thread.run(
                self._mutation_check.watch, (each for name, each in named if name not in shared)
            )
        return shards

    def _shards_layout(self, plan: JobPlan) -> Layout:
        """Where it may be cut depends on the optimizer."""
        return lay_out(plan.optimizer.configure(self._replica.description.tensors))

    async def _pull(self, shards: ShardClient, step: int) -> bool:
        """Returns whether the weights are new."""
        if self._loaded == step:
            return False
        with span("pull", step + 1):
            await shards.pull(step)
        self._loaded, self._averages = step, None
        return True

    def _gradient(
        self, task: Task, parts: Parts, read: ReadRows, on_written: Callable[[str], None] | None = None
    ) -> Gradient:
        self._replica.begin(task, 0, read)
        figures, unused = self._buffers.writer.write_gradient(parts, on_written)
        return Gradient(figures, unused, self._replica.recipe.tables.gradients())

    async def _push(self, deal: Deal, shards: ShardClient, gradient: Gradient, **fields: object) -> None:
        if gradient.is_sound:
            push = Push(generation=deal.plan.generation, step=deal.task.step, unused=gradient.unused)
            with span("push", deal.task.step + 1):
                await shards.push(
                    push.model_copy(update={"weight": gradient.figures.weight, **fields}), gradient.rows
                )
