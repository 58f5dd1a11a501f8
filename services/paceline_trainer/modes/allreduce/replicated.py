"""A rank that holds the whole model and optimizer, and keeps them from one group to the next.

Its result is that of `sync` mode, bit for bit. Nothing but `apply` changes its state, so a step that a fault
cuts short leaves no trace.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import torch

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.collective.group import Group
from paceline.collective.ordered_fold import OrderedFold
from paceline.collective.single_threads import SingleThreads
from paceline.collective.state_transfer import PeerReader, send_state
from paceline.model.sparse_tables import ReadRows
from paceline.service.spans import span
from paceline.tables.dense.layout import Piece, lay_out
from paceline.tables.dense.tensor_state import StateReader, TensorState
from paceline.wire.messages.group import Join, Mustered
from paceline.wire.messages.shards import Apply, Position, ShardSlot
from paceline.wire.messages.training import JobPlan, Task
from paceline_trainer.gradient_writer import GradientWriter
from paceline_trainer.model_description import named_tensors
from paceline_trainer.modes.allreduce.rank import Reduced, SparsePush
from paceline_trainer.modes.base import TaskResult
from paceline_trainer.mutation_check import MutationCheck
from paceline_trainer.replica import Parts, Replica


class ReplicatedRank:
    _fold: OrderedFold

    def __init__(self, replica: Replica, plan: JobPlan) -> None:
        self.position = Position()
        self.has_first_values = True
        self._replica, self._device = replica, replica.placement.device
        self._slot: ShardSlot | None = None
        """None while its state is not whole."""
        self._last_apply: Apply | None = None
        self._has_gradient, self._is_checked = False, False
        self._threads, self._writer = SingleThreads(self._device), GradientWriter(replica)
        self._pieces = lay_out(plan.optimizer.configure(replica.description.tensors)).pieces
        self._values = {name: each.detach() for name, each in named_tensors(replica.model).items()}
        # Every batch starts from the step's buffers, and leaves its own in the model.
        self._values |= {name: self._values[name].clone() for name in self._writer.buffers}
        self._stripes = _share_out(self._pieces, self._threads.count)
        self._optimizer = plan.optimizer.name
        self._states = self._new_states()
        self._mutation_check = MutationCheck()
        self._mutation_check.watch(replica.model.parameters())

    def held(self) -> Mustered:
        return Mustered(
            seat=self._slot,
            position=self.position,
            last_apply=self._last_apply,
            has_gradient=self._has_gradient,
        )

    def join(self, order: Join, group: Group) -> None:
        ranks = order.plan.ranks
        is_receiver = ranks[group.rank] in order.receivers
        if not (is_receiver or order.stored) and self.position.step < order.position.step:
            assert order.last_apply
            self.apply(order.last_apply)
        self._has_gradient, self._writer.targets = False, {}
        vars(self).pop("_fold", None)  # There may be no room for two.
        group.connect(self._device)
        if order.stored or is_receiver:
            self._restore(CheckpointReader(order.stored) if order.stored else PeerReader(group, 0))
        elif order.receivers and not group.rank:
            send_state(group, [ranks.index(each) for each in order.receivers], self._by_tensor())
        self._slot, self.position, self._last_apply = order.seat, order.position, order.last_apply
        self._saved = {piece.tensor.name for piece in _share_out(self._pieces, group.size)[group.rank]}
        may_share = order.plan.transport == "auto"
        self._fold = OrderedFold(
            self._replica.layout, group, self._device, self._threads, may_share=may_share
        )
        self._writer.targets = self._fold.gradient

    def train(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> Reduced:
        figures, pushes = [], []
        self._fold.begin()
        for wave in range(math.ceil(task.total / task.stride)):
            weight, unused = 0.0, tuple[str, ...]()
            if wave < len(batches) and not task.spare:
                with (
                    span("compute", task.step + 1),
                    self._mutation_check.checking(wholly=not self._is_checked),
                ):
                    self._begin(task, wave, read)
                    batch, unused = self._writer.write_gradient(batches[wave])
                figures.append(batch)
                weight, rows, self._is_checked = batch.weight, self._replica.recipe.tables.gradients(), True
                pushes.append(SparsePush(task.index + wave * task.stride, task.total, weight, rows))
            with span("reduce", task.step + 1):
                self._fold.add_wave(weight, unused)
        with span("reduce", task.step + 1):
            squares = self._fold.finish()
        self._has_gradient = True
        return Reduced(tuple(figures), squares, pushes)

    def validate(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> TaskResult:
        if task.spare:
            return TaskResult()
        self._begin(task, 0, read)
        with self._mutation_check.checking():
            return TaskResult(*self._replica.validate(task, batches))

    def run_without_gradients(self, work: Callable[[], None]) -> None:
        work()

    @torch.no_grad()
    def apply(self, order: Apply) -> None:
        slot, self._slot, self.has_first_values = self._slot, None, False
        for name in self._writer.trained:
            self._values[name].grad = None if name in self._fold.unused else self._fold.mean[name]
        self._threads.map(lambda state: state.step(order.lr_factor, order.clip_scale), self._states)
        for name in self._writer.trained:
            self._values[name].grad = None
        for name in self._writer.buffers:
            self._values[name].copy_(self._fold.mean[name])
        self._slot, self.position, self._last_apply, self._has_gradient = slot, order.position, order, False

    def state(self) -> Iterator[Values]:
        return (values for state in self._states for values in state.state(self._saved.__contains__))

    def _new_states(self) -> list[TensorState]:
        return [
            TensorState(self._optimizer, ((piece, self._values[piece.tensor.name]) for piece in stripe))
            for stripe in self._stripes
        ]

    def _restore(self, reader: StateReader) -> None:
        self._slot, self.has_first_values, self._states = None, False, self._new_states()
        for state in self._states:
            state.restore(reader)

    def _by_tensor(self) -> Iterator[list[Values]]:
        for state in self._states:
            yield from (list(slots) for _, slots in groupby(state.state(), attrgetter("tensor")))

    @torch.no_grad()
    def _begin(self, task: Task, offset: int, read: ReadRows) -> None:
        for name in self._writer.buffers:
            self._replica.model.get_buffer(name).copy_(self._values[name])
        self._replica.begin(task, offset, read)


def _share_out(pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """Into about equal shares of whole tensors."""
    shares: list[list[Piece]] = [[] for _ in range(count)]
    sizes = [0] * count
    for piece in sorted(pieces, key=lambda each: -each.stop):
        smallest = sizes.index(min(sizes))
        shares[smallest].append(piece)
        sizes[smallest] += piece.stop
    return shares
