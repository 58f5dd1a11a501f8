"""A rank under FSDP, which holds a part of the model and of the optimizer, and loads it for each group."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.collective.group import Group
from paceline.collective.ordered_fold import OrderedFold
from paceline.model.replica import Parts, Replica
from paceline.service.spans import span
from paceline.tables.dense.arithmetic import block_squares
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.tables.dense.layout import lay_out
from paceline.tables.dense.tensor_state import TensorState, Wanted
from paceline.wire.messages.group import Join, Mustered
from paceline.wire.messages.shards import Apply
from paceline.wire.messages.training import Figures, JobPlan
from paceline_trainer.modes.allreduce.rank import Rank
from paceline_trainer.modes.allreduce.sharded_model import ShardedModel

T = TypeVar("T")


class ShardedRank(Rank):
    def __init__(self, replica: Replica, plan: JobPlan) -> None:
        super().__init__(replica, plan)
        specs = [piece.tensor for piece in self._pieces]
        self._model = ShardedModel(replica, [each for each in specs if each.role != "buffer"], self._threads)
        self._buffer_layout = lay_out(tuple(each for each in specs if each.role == "buffer"))
        self._step_buffers = TensorState(
            None, ((each, self._buffers[each.tensor.name]) for each in self._buffer_layout.pieces)
        )
        self._weight = 0.0
        """Of the step's batches so far."""

    def held(self) -> Mustered:
        return Mustered()

    def can_join(self, order: Join, member: str) -> bool:
        return order.stored is not None and not order.stored.fresh

    def join(self, order: Join, group: Group) -> None:
        self._group, self._states, self._weight, self.position = group, [], 0.0, order.position
        group.connect(self._device)
        self._model.join(group)
        self._averages = self._new_averages(each for unit in self._model.units for each in unit.own_pieces())
        self._states = [
            TensorState(self._optimizer, unit.own_pieces(), self._averages) for unit in self._model.units
        ]
        if order.stored:
            reader = CheckpointReader(order.stored)
            for state in (*self._states, self._step_buffers):
                state.restore(reader)
        self._fold = OrderedFold(self._buffer_layout, group, self._device, self._threads, may_share=False)

    def run_without_gradients(self, work: Callable[[], T]) -> T:
        with self._model.computing():
            return work()

    @torch.no_grad()
    def apply(self, order: Apply) -> None:
        for unit, fold in zip(self._model.units, self._model.folds, strict=True):
            for name, mean in fold.mean.items():
                is_stepped = name in fold.used and not order.skip
                unit.values[name].grad = mean.view_as(unit.values[name]) if is_stepped else None
            fold.used.clear()
        self._threads.map(
            lambda state: state.step(order.lr_factor, order.clip_scale, order.average_share), self._states
        )
        self._keep_buffers()
        self.position, self._weight = order.position, 0.0

    def state(self, is_wanted: Wanted) -> Iterator[Values]:
        for state in (*self._states, *([] if self._group.rank else [self._step_buffers])):
            yield from state.state(is_wanted)

    @contextmanager
    def _using_averages(self) -> Iterator[None]:
        own = {unit: unit.values for unit in self._model.units}
        try:
            for unit, values in own.items():
                unit.values = {name: self._averages.get(name, each) for name, each in values.items()}
            yield
        finally:
            for unit, values in own.items():
                unit.values = values

    def _add_wave(self, step: int, parts: Parts | None) -> Figures | None:
        replica, model = self._replica, self._model
        weight = sum(micro.weight for micro in replica.micro_batches(parts or ()))
        shares = []
        for rank, note in enumerate(self._group.all_gather(struct.pack("d", weight))):
            if theirs := struct.unpack("d", note)[0]:
                self._weight += theirs
                shares.append((rank, theirs / self._weight))
        for fold in model.folds:
            fold.begin_wave(shares)
        with span("compute", step), model.computing():
            figures = self._learn(parts)
        with span("reduce", step):
            for fold in model.folds:
                fold.end_wave()
            for name in self._buffers:
                self._fold.gradient[name].copy_(replica.model.get_buffer(name).detach())
            self._fold.add_wave(weight, ())
        return figures

    def _audit(self, parts: Parts | None) -> Figures | None:
        with self._model.computing(folds=False):
            figures = self._learn(parts)
        return figures and self._replica.with_finiteness(figures, self._model.extremes)

    def _learn(self, parts: Parts | None) -> Figures | None:
        if parts is None:
            return None
        self._model.fingerprint = Fingerprint() if self._replica.is_audited else None
        figures = self._replica.learn(parts, self._backward)
        return (
            self._replica.with_fingerprint(figures, self._model.fingerprint)
            if self._model.fingerprint
            else figures
        )

    def _backward(self, objective: torch.Tensor, is_last: bool) -> None:
        self._model.is_last_micro_batch = is_last
        objective.backward()
        self._model.end_backward()

    def _finish(self) -> NDArray[np.float64]:
        self._fold.finish()
        means = [fold.mean.values() for fold in self._model.folds]
        return np.concatenate(self._threads.map(block_squares, means)) if self._weight else np.empty(0)
