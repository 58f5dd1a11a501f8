"""Pieces of a model in one process: their values, their optimizers, and their part of a checkpoint."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import torch

from paceline.checkpoint.shard_file import Values
from paceline.config.tensor_spec import TensorSpec
from paceline.tables.dense.arithmetic import fold_into
from paceline.tables.dense.layout import Piece
from paceline.tables.dense.optimizers import build_optimizer, is_own
from paceline.tables.dense.own_optimizer_state import empty_slot, own_slots, set_own_slots
from paceline.tables.dense.views import typed
from paceline.wire.messages.model import AVERAGE, VALUE
from paceline.wire.tensors import bytes_of, dtype_name

_SCALAR_SLOTS = ("step", "mu_product", "eta", "mu")
_SUMMED_AXIS = {"row_var": -1, "col_var": -2}
"""Adafactor's slots, which are the only ones that differ from their parameter in shape."""


Wanted = Callable[[TensorSpec], bool]


def is_frozen(tensor: TensorSpec) -> bool:
    return tensor.role == "frozen"


def is_moving(tensor: TensorSpec) -> bool:
    return tensor.role != "frozen"


class StateReader(Protocol):
    def read(self, tensor: str, start: int, stop: int, slot: str | None = None) -> Iterator[Values]: ...


class TensorState:
    def __init__(
        self,
        optimizer: str | None,
        pieces: Iterable[tuple[Piece, torch.Tensor]],
        averages: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """Each tensor is contiguous, on any device. With no `optimizer`, there are only values.

        `averages` holds the moving averages of the trained ones, by name, if there are to be any.
        """
        self._pieces, self._averages = list(pieces), averages or {}
        trained = [(values, each.tensor.optimizer) for each, values in self._pieces if each.is_trained]
        self._optimizers = build_optimizer(optimizer, trained) if optimizer else []
        groups = [(each, group) for each in self._optimizers for group in each.param_groups]
        self._rates = [(group, group["lr"]) for _, group in groups]
        self._optimizer_of = {
            id(values): (each, group) for each, group in groups for values in group["params"]
        }

    @torch.no_grad()
    def step(self, lr_factor: float, clip_scale: float, average_share: float = 0.0) -> None:
        """Step the tensors that have a `grad`."""
        for _, values in self._pieces if clip_scale != 1 else ():
            if values.grad is not None:
                values.grad.mul_(clip_scale)
        for group, lr in self._rates:
            group["lr"] = lr * lr_factor
        for optimizer in self._optimizers:
            optimizer.step()
        for piece, values in self._pieces if average_share else ():
            if (average := self._averages.get(piece.tensor.name)) is not None:
                fold_into(average, [(values, average_share)])

    def state(self, is_wanted: Wanted = lambda tensor: True) -> Iterator[Values]:
        """On the CPU these are views, valid until the next step."""
        for piece, values in (each for each in self._pieces if is_wanted(each[0].tensor)):
            average = self._averages.get(piece.tensor.name)
            for slot, tensor in {VALUE: values, AVERAGE: average, **self._slots(values)}.items():
                if tensor is not None:
                    scalar = slot in _SCALAR_SLOTS
                    start = 0 if scalar else piece.start
                    yield Values(
                        piece.tensor.name, slot, dtype_name(tensor.dtype), start, bytes_of(tensor), scalar
                    )

    @torch.no_grad()
    def restore(self, reader: StateReader) -> None:
        for piece, values in self._pieces:
            slot = None if id(values) in self._optimizer_of else VALUE
            stop = sys.maxsize if piece.is_whole else piece.stop
            own: dict[str, torch.Tensor] = {}
            for stored in reader.read(piece.tensor.name, piece.start, stop, slot):
                source = typed(stored.data, stored.dtype)
                if stored.slot.startswith("[") and stored.slot not in own:
                    own[stored.slot] = empty_slot(stored.slot, source.dtype, values.device)
                if stored.slot != AVERAGE:
                    target = own[stored.slot] if stored.slot in own else self._target(values, stored)
                elif piece.tensor.name in self._averages:
                    target = self._averages[piece.tensor.name]
                else:
                    continue
                at = 0 if stored.scalar else stored.start - piece.start
                target.view(-1)[at : at + len(source)].copy_(source)
            if own:
                set_own_slots(self._optimizer_of[id(values)][0], own)

    def _slots(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        if id(values) not in self._optimizer_of:
            return {}
        optimizer = self._optimizer_of[id(values)][0]
        return own_slots(optimizer) if is_own(optimizer) else optimizer.state[values]

    def _target(self, values: torch.Tensor, stored: Values) -> torch.Tensor:
        if stored.slot == VALUE:
            return values
        slots, group = self._slots(values), self._optimizer_of[id(values)][1]
        if (target := slots.get(stored.slot)) is None:
            shape = [] if stored.scalar else list(values.shape)
            if stored.slot in _SUMMED_AXIS:
                shape[_SUMMED_AXIS[stored.slot]] = 1
            is_on_cpu = stored.slot in ("step", "mu_product") and not group.get("fused")  # As torch has it.
            target = slots[stored.slot] = torch.zeros(
                shape, dtype=getattr(torch, stored.dtype), device="cpu" if is_on_cpu else values.device
            )
        return target
