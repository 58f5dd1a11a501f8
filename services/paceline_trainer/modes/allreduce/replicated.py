"""A rank that holds the whole model and optimizer, and keeps them from one group to the next."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.collective.group import Group
from paceline.collective.ordered_fold import OrderedFold
from paceline.collective.state_transfer import PeerReader, send_state
from paceline.model.replica import Parts, Replica
from paceline.service.spans import span
from paceline.tables.dense.layout import share_out
from paceline.tables.dense.tensor_state import StateReader, TensorState, Wanted
from paceline.wire.messages.group import Join, Mustered
from paceline.wire.messages.shards import Apply, ShardSlot
from paceline.wire.messages.training import Figures, JobPlan
from paceline_trainer.gradient_writer import GradientWriter
from paceline_trainer.modes.allreduce.rank import Rank
from paceline_trainer.mutation_check import MutationCheck

T = TypeVar("T")


class ReplicatedRank(Rank):
    def __init__(self, replica: Replica, plan: JobPlan) -> None:
        super().__init__(replica, plan)
        self._slot: ShardSlot | None = None
        """None while its state is not whole."""
        self._last_apply: Apply | None = None
        self._has_first_values, self._has_gradient, self._is_checked = True, False, False
        self._writer = GradientWriter(replica)
        self._values = {
            name: each.detach() for name, each in replica.model.named_parameters()
        } | self._buffers
        self._stripes = share_out(self._pieces, self._threads.count)
        self._averages = self._new_averages((each, self._values[each.tensor.name]) for each in self._pieces)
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

    def can_join(self, order: Join, member: str) -> bool:
        gets_values = (
            order.position.step or (order.stored and not order.stored.fresh) or member in order.receivers
        )
        return bool(gets_values or self._has_first_values or self._slot == order.seat)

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
        self._saved = {piece.tensor.name for piece in share_out(self._pieces, group.size)[group.rank]}
        may_share = order.plan.transport == "auto"
        self._fold = OrderedFold(
            self._replica.layout, group, self._device, self._threads, may_share=may_share
        )
        self._writer.targets = self._fold.gradient

    def run_without_gradients(self, work: Callable[[], T]) -> T:
        with self._mutation_check.checking():
            return work()

    @torch.no_grad()
    def apply(self, order: Apply) -> None:
        slot, self._slot, self._has_first_values = self._slot, None, False
        for name in self._writer.trained:
            self._values[name].grad = (
                None if order.skip or name in self._fold.unused else self._fold.mean[name]
            )
        self._threads.map(
            lambda state: state.step(order.lr_factor, order.clip_scale, order.average_share), self._states
        )
        for name in self._writer.trained:
            self._values[name].grad = None
        self._keep_buffers()
        self._slot, self.position, self._last_apply, self._has_gradient = slot, order.position, order, False

    def state(self, is_wanted: Wanted) -> Iterator[Values]:
        saved = self._saved
        return (
            each
            for state in self._states
            for each in state.state(lambda tensor: tensor.name in saved and is_wanted(tensor))
        )

    def _using_averages(self) -> AbstractContextManager[None]:
        return self._replica.with_values(self._averages)

    def _add_wave(self, step: int, parts: Parts | None) -> Figures | None:
        figures, unused = None, tuple[str, ...]()
        if parts is not None:
            with span("compute", step), self._mutation_check.checking(wholly=not self._is_checked):
                figures, unused = self._writer.write_gradient(parts)
            self._is_checked = True
        with span("reduce", step):
            self._fold.add_wave(figures.weight if figures else 0.0, unused)
        return figures

    def _audit(self, parts: Parts | None) -> Figures | None:
        return None if parts is None else self._writer.audit(parts)

    def _finish(self) -> NDArray[np.float64]:
        self._fold.finish()
        self._has_gradient = True
        return self._fold.squares()

    def _new_states(self) -> list[TensorState]:
        return [
            TensorState(
                self._optimizer,
                ((piece, self._values[piece.tensor.name]) for piece in stripe),
                self._averages,
            )
            for stripe in self._stripes
        ]

    def _restore(self, reader: StateReader) -> None:
        self._slot, self._has_first_values, self._states = None, False, self._new_states()
        for state in self._states:
            state.restore(reader)

    def _by_tensor(self) -> Iterator[list[Values]]:
        for state in self._states:
            yield from (list(slots) for _, slots in groupby(state.state(), attrgetter("tensor")))
