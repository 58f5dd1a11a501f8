"""A rank under FSDP, which holds a slice of the model and of the optimizer.

The result is that of `sync` mode, to rounding: batches count by their weights, each starts from the step's
buffers and is seeded by its number, and the first batch's buffers are kept.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from paceline.channel.memory import allocate
from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.collective.process_group import form, network_faults
from paceline.collective.redis_store import BusStore
from paceline.model.sparse_tables import ReadRows
from paceline.service.spans import span
from paceline.tables.dense.layout import lay_out
from paceline.tables.dense.tensor_state import TensorState
from paceline.tables.dense.views import typed, view
from paceline.tables.sparse.gradients import RowGradients
from paceline.wire.messages.group import Join
from paceline.wire.messages.shards import Apply
from paceline.wire.messages.training import Task
from paceline_trainer.modes.allreduce.batch_weights import BatchWeights
from paceline_trainer.modes.allreduce.rank import Reduced, SparsePush
from paceline_trainer.modes.allreduce.sharded_model import ShardedModel
from paceline_trainer.modes.base import TaskResult
from paceline_trainer.objective import Losses
from paceline_trainer.replica import MicroBatch, Parts, Replica, figures_of


class ShardedRank:
    def __init__(self, replica: Replica, order: Join, rank: int, store: BusStore) -> None:
        plan, self._replica, self._rank = order.plan, replica, rank
        self._group = form(store, rank, len(plan.ranks), replica.placement.device)
        with network_faults():
            self._parallel = ShardedModel(replica, plan.optimizer, self._group)
        self.position = order.position
        self._parameters = TensorState(plan.optimizer.name, self._parallel.pieces)
        self._buffer_layout = lay_out(
            tuple(each for each in replica.description.tensors if each.role == "buffer")
        )
        self._step_buffers, self._next_buffers = (allocate(self._buffer_layout.size) for _ in range(2))
        pieces = self._buffer_layout.pieces
        self._buffers = TensorState(None, ((piece, view(self._step_buffers, piece)) for piece in pieces))
        self._keep_buffers(self._step_buffers)
        if order.stored:
            for state in (self._parameters, self._buffers):
                state.restore(CheckpointReader(order.stored))

    @network_faults()
    def train(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> Reduced:
        replica, parallel = self._replica, self._parallel
        micros = [replica.micro_batches(parts) for parts in batches]
        own = [] if task.spare else [micro for batch in micros for micro in batch if micro.weight]
        weight = sum(micro.weight for micro in own)
        figures = []
        rows: dict[str, list[RowGradients]] = {}

        def work(micro: MicroBatch) -> tuple[torch.Tensor, Losses]:
            given = replica.objective.forward(micro.batch)
            return replica.objective.scaled(given, micro.weight / agreed.mean_weight)

        with span("compute", task.step + 1), BatchWeights(self._group, weight, len(own)) as agreed:
            for offset, batch in enumerate([] if task.spare else micros):
                self._begin(task, offset, read)
                counted = (micro for micro in batch if micro.weight)
                losses = [parallel.backward(partial(work, each)) for each in counted]
                figures.append(figures_of(batch, losses))
                for name, gradients in replica.recipe.tables.gradients().items():
                    rows.setdefault(name, []).append(gradients.times(agreed.mean_weight / weight))
                if offset == 0:
                    self._keep_buffers(self._next_buffers)
            for _ in range(agreed.most_passes - len(own)):
                self._begin(task, 0, read)
                parallel.idle(_heaviest(micros))
        if len(self._next_buffers):
            distributed.broadcast(typed(self._next_buffers, "uint8"), group=self._group, group_src=0)
        joined = {name: RowGradients.join(parts) for name, parts in rows.items()}
        return Reduced(
            tuple(figures),
            self._squares(),
            [] if task.spare else [SparsePush(task.index, task.count, weight, joined)],
        )

    @network_faults()
    def validate(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> TaskResult:
        replica, run_without_gradients = self._replica, self._parallel.run_without_gradients
        self._begin(task, 0, read)
        if task.kind == "sample":
            return TaskResult(sample=run_without_gradients(replica.preview, counts=not task.spare))
        micros = replica.micro_batches(batches[0])
        own = [micro for micro in micros if micro.weight]
        passes = BatchWeights(self._group, 0, len(own)).most_passes
        figures = [
            run_without_gradients(partial(replica.evaluate, each.batch), counts=not task.spare)
            for each in own
        ]
        stand_in = replica.placement.move(_heaviest([micros]).batch)
        for _ in range(len(own), passes):
            run_without_gradients(partial(replica.recipe.evaluate, replica.model, stand_in), counts=False)
        return TaskResult(tuple(filter(None, figures)))

    @network_faults()
    def run_without_gradients(self, work: Callable[[], None]) -> None:
        self._parallel.run_without_gradients(work, counts=True)

    def apply(self, order: Apply) -> None:
        self._parameters.step(order.lr_factor, order.clip_scale)
        for _, values in self._parallel.pieces:
            values.grad = None
        self._step_buffers[:], self.position = self._next_buffers, order.position

    def state(self) -> Iterator[Values]:
        yield from self._parameters.state()
        if self._rank == 0:
            yield from self._buffers.state()

    @torch.no_grad()
    def _begin(self, task: Task, offset: int, read: ReadRows) -> None:
        for piece in self._buffer_layout.pieces:
            values = view(self._step_buffers, piece).view(piece.tensor.shape)
            self._replica.model.get_buffer(piece.tensor.name).copy_(values)
        self._replica.begin(task, offset, read)

    def _keep_buffers(self, memory: memoryview) -> None:
        for piece in self._buffer_layout.pieces:
            view(memory, piece).copy_(self._replica.model.get_buffer(piece.tensor.name).detach().reshape(-1))

    def _squares(self) -> NDArray[np.float64]:
        self._parallel.take_gradients()
        own = (values for _, values in self._parallel.pieces)
        norm = torch.nn.utils.get_total_norm([values.grad for values in own if values.grad is not None])
        return np.array([float(norm) ** 2])


def _heaviest(batches: Sequence[Sequence[MicroBatch]]) -> MicroBatch:
    """To keep up with other ranks. One with no weight may have no finite loss."""
    return max((micro for batch in batches for micro in batch), key=lambda micro: micro.weight)
