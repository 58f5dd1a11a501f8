"""The ordered fold for one rank's part of one unit, whose gradients may arrive in any order. No I/O.

A batch's gradient is the sum of its micro-batches'. It is folded, and freed, as soon as it is whole and all
earlier batches of the wave are folded.
"""

from collections.abc import Collection, Sequence

import torch

from paceline.base.errors import InputError
from paceline.collective.deterministic_pool import DeterministicPool
from paceline.tables.dense.arithmetic import fold_into
from paceline.tables.dense.views import view_of
from paceline_trainer.modes.allreduce.parameter_units import ParameterUnit


class UnitFold:
    def __init__(self, unit: ParameterUnit, threads: DeterministicPool) -> None:
        self.mean = {
            name: torch.zeros_like(each).view(-1)
            for name, each in unit.values.items()
            if name in unit.trained
        }
        self.used: set[str] = set()
        self._unit, self._threads = unit, threads

    def begin_wave(self, shares: Sequence[tuple[int, float]]) -> None:
        """The ranks that have a batch, in order, and how far each batch moves the mean."""
        self._waiting = dict(shares)
        self._sums: dict[int, dict[str, torch.Tensor]] = {rank: {} for rank in self._waiting}
        self._whole: set[int] = set()

    def add(self, rank: int, part: torch.Tensor, names: Collection[str], *, is_whole: bool) -> None:
        """`part` has the gradients of these parameters, from one micro-batch."""
        if rank not in self._waiting:
            raise InputError(
                "FSDP needs a layer's gradient in one piece; checkpoint with use_reentrant=False"
            )
        self.used.update(names)
        sums = self._sums[rank]
        for piece in (each for each in self._unit.own.pieces if each.tensor.name in names):
            name = piece.tensor.name
            gradient = view_of(part, piece).to(self.mean[name].dtype)
            sums[name] = sums[name].add_(gradient) if name in sums else gradient
        self._whole |= {rank} if is_whole else set()
        while self._waiting and next(iter(self._waiting)) in self._whole:
            self._fold_next()

    def end_wave(self) -> None:
        while self._waiting:
            self._fold_next()

    def _fold_next(self) -> None:
        rank = next(iter(self._waiting))
        sums, share = self._sums.pop(rank), self._waiting.pop(rank)

        def fold(name: str) -> None:
            fold_into(
                self.mean[name], [(sums[name] if name in sums else torch.zeros_like(self.mean[name]), share)]
            )

        self._threads.map(fold, self.mean)
