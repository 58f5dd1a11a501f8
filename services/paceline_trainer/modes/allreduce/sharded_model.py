"""A replica under FSDP: each rank keeps a part of every unit, and gathers a unit only while it computes it.

Parts are cut between blocks, as shards' are, so their number changes no bit. torch's FSDP cuts between rows.

Ranks talk in rounds. In each, every rank asks for one thing: to gather a unit, to have a unit's gradient
folded, or nothing, once it is done. All requests are served, until every rank is done. So batches may take
different paths through the model, and a rank that has no batch only serves.
"""

import enum
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from paceline.collective.deterministic_pool import DeterministicPool
from paceline.collective.group import Group
from paceline.config.tensor_spec import TensorSpec
from paceline.model.replica import Replica
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.tables.dense.layout import Layout
from paceline.tables.dense.views import part_of, view_of
from paceline_trainer.modes.allreduce.parameter_units import ParameterUnit, cast_by_autocast, layers_of
from paceline_trainer.modes.allreduce.unit_fold import UnitFold

_REQUEST = struct.Struct("BI?")
"""What is asked, of which unit, and whether a gradient is whole. A flag for each parameter follows."""


class _UnitNeed(enum.IntEnum):
    NOTHING = enum.auto()
    GATHER = enum.auto()
    FOLD = enum.auto()


class ShardedModel:
    def __init__(self, replica: Replica, specs: Sequence[TensorSpec], threads: DeterministicPool) -> None:
        model, self._device, self._threads = replica.model, replica.placement.device, threads
        self.is_last_micro_batch = False
        self.fingerprint: Fingerprint | None = None
        self.extremes: list[torch.Tensor] = []
        """Where gradients are not folded, all that is kept of each: its largest magnitude."""
        self.units: list[ParameterUnit] = []
        self._kept: set[int] = set()
        """The units that stay gathered to the end of the batch, as they are used outside of any layer."""
        self._current: int | None = None
        self._gradients: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        left = {id(model.get_parameter(each.name)): each for each in specs}
        for layer in [*layers_of(model), None]:
            own = [left.pop(id(each)) for each in (layer or model).parameters() if id(each) in left]
            cast = cast_by_autocast(layer) if layer and replica.placement.precision != "float32" else []
            narrow = {each.name for each in own if any(model.get_parameter(each.name) is one for one in cast)}
            unit = ParameterUnit(own, model, dict.fromkeys(narrow, replica.placement.precision), self._device)
            self._add_unit(unit, layer)
        self._request_size = _REQUEST.size + max(len(unit.trained) for unit in self.units)

    def join(self, group: Group) -> None:
        self._group, self.folds = group, []
        for unit in self.units:
            unit.take_part(group.rank, group.size)
        self.folds = [UnitFold(unit, self._threads) for unit in self.units]

    @contextmanager
    def computing(self, *, folds: bool = True) -> Iterator[None]:
        """Every rank enters it at the same time, and all leave it together."""
        self._folds_gradients, self.extremes = folds, []
        try:
            self._keep(len(self.units) - 1)
            yield
            self._free_all()
            while self._round(_UnitNeed.NOTHING):
                pass
        finally:
            self._free_all()
            self._gradients.clear()

    def end_backward(self) -> None:
        """Send the gradients of units that have unused parameters."""
        for index in list(self._gradients):
            self._send_gradient(index)

    def _add_unit(self, unit: ParameterUnit, layer: nn.Module | None) -> None:
        index = len(self.units)
        self.units.append(unit)
        for name, parameter in unit.parameters.items():
            vars(parameter)["gather_unit"] = partial(self._keep, index)
            if name in unit.trained:
                with torch._C.DisableTorchFunctionSubclass():
                    parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, index, name))
        if layer is not None:
            untraced: Callable[..., Any] = torch.compiler.disable
            layer.register_forward_pre_hook(untraced(lambda *_: self._enter(index)), prepend=True)
            layer.register_forward_hook(
                untraced(lambda _, *call: self._await_backward(index, *call)), with_kwargs=True
            )

    def _enter(self, index: int) -> None:
        """A layer's forward or backward pass begins, so that of the last one is over."""
        if index != self._current and index not in self._kept:
            if self._current is not None:
                self.units[self._current].free()
            self._current = index
            self._round(_UnitNeed.GATHER, index)

    def _keep(self, index: int) -> None:
        if index == self._current:
            self._current = None
        elif index not in self._kept:
            self._round(_UnitNeed.GATHER, index)
        self._kept.add(index)

    def _free_all(self) -> None:
        self._kept, self._current = set(), None
        for unit in self.units:
            unit.free()

    def _await_backward(self, index: int, args: Any, kwargs: Any, output: Any) -> None:
        """A view's own hook is lost if it is changed in place, so its base gets one too."""

        def with_bases(nested: Any) -> dict[int, torch.Tensor]:
            tensors = [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]
            return {
                id(each): each for each in (*tensors, *(each._base for each in tensors)) if each is not None
            }

        given = with_bases((args, kwargs))
        for key, tensor in with_bases(output).items():
            if tensor.grad_fn and key not in given:
                tensor.register_hook(lambda _: self._enter(index))

    def _take_gradient(self, index: int, name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            taken, gradient, parameter.grad = self._gradients[index], parameter.grad.to_dense(), None
            if self.fingerprint:
                self.fingerprint.add(name, gradient)
            if not self._folds_gradients:
                self.extremes.append(gradient.abs().max())
                del self._gradients[index]
                return
            taken[name] = taken[name].add_(gradient) if name in taken else gradient
            if len(taken) == len(self.units[index].trained):
                self._send_gradient(index)

    def _send_gradient(self, index: int) -> None:
        trained, taken = self.units[index].trained, self._gradients[index]
        is_whole = self.is_last_micro_batch and len(taken) == len(trained)
        self._round(_UnitNeed.FOLD, index, is_whole, bytes(name in taken for name in trained))
        del self._gradients[index]

    def _round(self, ask: _UnitNeed, index: int = 0, is_whole: bool = False, flags: bytes = b"") -> bool:
        """Returns whether any rank has asked for anything."""
        own = (_REQUEST.pack(ask, index, is_whole) + flags).ljust(self._request_size, b"\0")
        askers: dict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
        for rank, request in enumerate(self._group.all_gather(own)):
            askers[_REQUEST.unpack_from(request)[:2]][rank] = request
        with torch.no_grad():
            for (asked, unit), requests in askers.items():
                if asked == _UnitNeed.GATHER:
                    self._gather(self.units[unit], list(requests))
                elif asked == _UnitNeed.FOLD:
                    self._fold(unit, requests)
        return any(asked != _UnitNeed.NOTHING for asked, _ in askers)

    def _gather(self, unit: ParameterUnit, takers: Sequence[int]) -> None:
        group, incoming = self._group, {}
        if group.rank in takers:
            unit.allocate()
            incoming = {rank: part_of(unit.memory, part) for rank, part in enumerate(unit.parts)}
        own = incoming.pop(group.rank) if incoming else self._bytes(unit.own.size)
        unit.write_own_part(own)
        group.all_to_all({peer: own for peer in takers if peer != group.rank}, incoming, self._device)

    def _fold(self, index: int, requests: dict[int, bytes]) -> None:
        group, unit = self._group, self.units[index]
        parts = [
            Layout(0, tuple(each for each in part.pieces if each.tensor.name in unit.trained))
            for part in unit.parts
        ]
        outgoing = {rank: self._bytes(part.size) for rank, part in enumerate(parts) if group.rank in requests}
        for rank, memory in outgoing.items():
            for piece in parts[rank].pieces:
                if (gradient := self._gradients[index].get(piece.tensor.name)) is not None:
                    view_of(memory, piece).copy_(gradient.reshape(-1)[piece.start : piece.stop])
        incoming = {peer: self._bytes(parts[group.rank].size) for peer in requests if peer != group.rank}
        own = outgoing.pop(group.rank, None)
        group.all_to_all(outgoing, incoming, self._device)
        for rank, request in requests.items():
            names = {name for name, flag in zip(unit.trained, request[_REQUEST.size :], strict=False) if flag}
            part = incoming.get(rank, own)
            assert part is not None
            self.folds[index].add(rank, part, names, is_whole=_REQUEST.unpack_from(request)[2])

    def _bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
