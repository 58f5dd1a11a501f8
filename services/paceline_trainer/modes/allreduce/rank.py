"""A trainer's share of a step and of the run's state in `allreduce` mode. It belongs to the recipe's thread.

Its result is that of `sync` mode, bit for bit. Nothing but `apply` changes its state, so a step that a fault
cuts short leaves no trace.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.checkpoint.shard_file import Values
from paceline.collective.deterministic_pool import DeterministicPool
from paceline.collective.group import Group
from paceline.collective.ordered_fold import OrderedFold
from paceline.model.replica import Parts, Replica
from paceline.model.sparse_tables import ReadRows
from paceline.service.spans import span
from paceline.tables.dense.layout import Piece, lay_out
from paceline.tables.dense.tensor_state import Wanted
from paceline.tables.sparse.gradients import RowGradients
from paceline.wire.messages.group import Join, Mustered
from paceline.wire.messages.shards import Apply, Position
from paceline.wire.messages.training import Figures, JobPlan, Task
from paceline_trainer.modes.base import TaskResult

T = TypeVar("T")


class SparsePush(NamedTuple):
    """Gradients of sparse tables, which the shards fold as number `place` of `among`."""

    place: int
    among: int
    weight: float
    rows: dict[str, RowGradients]


class Reduced(NamedTuple):
    figures: tuple[Figures, ...]
    squares: NDArray[np.float64]
    """Of this rank's part of the step's mean gradient."""
    pushes: list[SparsePush]


class Rank(ABC):
    _fold: OrderedFold

    def __init__(self, replica: Replica, plan: JobPlan) -> None:
        self.position, self._has_averages = Position(), bool(plan.train.ema_decay)
        self._replica, self._device, self._optimizer = replica, replica.placement.device, plan.optimizer.name
        self._threads = DeterministicPool(self._device)
        self._pieces = lay_out(plan.optimizer.configure(replica.description.tensors)).pieces
        names = (piece.tensor.name for piece in self._pieces if piece.tensor.role == "buffer")
        self._buffers = {name: replica.model.get_buffer(name).detach().clone() for name in names}
        """Every batch starts from these, and leaves its own in the model."""

    @abstractmethod
    def held(self) -> Mustered: ...

    @abstractmethod
    def can_join(self, order: Join, member: str) -> bool:
        """With this model, whose first values cannot be had back."""

    @abstractmethod
    def join(self, order: Join, group: Group) -> None: ...

    def train(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> Reduced:
        figures, pushes = [], []
        self._fold.begin()
        for wave in range(math.ceil(task.total / task.stride)):
            parts = batches[wave] if wave < len(batches) and not task.spare else None
            if parts is not None:
                self._begin(task, wave, read)
            if batch := self._add_wave(task.step + 1, parts):
                figures.append(batch)
                rows = self._replica.recipe.tables.gradients()
                pushes.append(SparsePush(task.index + wave * task.stride, task.total, batch.weight, rows))
        with span("reduce", task.step + 1):
            return Reduced(tuple(figures), self._finish(), pushes)

    def audit(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> TaskResult:
        """It leaves the step's mean gradient alone."""
        self._begin(task, 0, read)
        return TaskResult(tuple(filter(None, [self._audit(None if task.spare else batches[0])])))

    def validate(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> TaskResult:
        def validate() -> TaskResult:
            self._begin(task, 0, read)
            return TaskResult(*self._replica.validate(task, batches))

        with self._using_averages():
            return self.run_without_gradients(TaskResult if task.spare else validate)

    @abstractmethod
    def _using_averages(self) -> AbstractContextManager[None]:
        """In place of the weights, if there are any."""

    def _new_averages(self, pieces: Iterable[tuple[Piece, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return {
            each.tensor.name: torch.zeros_like(values)
            for each, values in pieces
            if each.is_trained and self._has_averages
        }

    @abstractmethod
    def run_without_gradients(self, work: Callable[[], T]) -> T:
        """Every rank calls it at the same time."""

    @abstractmethod
    def apply(self, order: Apply) -> None: ...

    @abstractmethod
    def state(self, is_wanted: Wanted) -> Iterator[Values]:
        """Its share of a checkpoint. Only `apply` changes it, so another thread may read it meanwhile."""

    @abstractmethod
    def _add_wave(self, step: int, parts: Parts | None) -> Figures | None:
        """Compute this rank's batch, if it has one, and fold the wave's gradients."""

    @abstractmethod
    def _audit(self, parts: Parts | None) -> Figures | None: ...

    @abstractmethod
    def _finish(self) -> NDArray[np.float64]:
        """Complete the mean gradient. Returns the sums of squares of this rank's blocks."""

    def _keep_buffers(self) -> None:
        for name, values in self._buffers.items():
            values.copy_(self._fold.mean[name])

    @torch.no_grad()
    def _begin(self, task: Task, offset: int, read: ReadRows) -> None:
        for name, values in self._buffers.items():
            self._replica.model.get_buffer(name).copy_(values)
        self._replica.begin(task, offset, read)
