"""Under FSDP, the parameters that are gathered and freed together: those of one layer, or all the rest.

A unit's parameters are views of one run of memory, which has no size while the unit is free. So whatever
autograd has saved of them is freed with it, and is back once the unit is gathered again.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from paceline.config.tensor_spec import TensorSpec
from paceline.tables.dense.layout import ALIGNMENT, Piece, cut, lay_out
from paceline.tables.dense.views import view_of

_NEED_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "numel", "dtype", "element_size", "is_floating_point"),
    *("device", "is_cuda", "is_meta", "requires_grad", "grad", "_version"),
}
_CAST_BY_AUTOCAST = ("Linear", "Conv1d", "Conv2d", "Conv3d", "Conv1D")


class _FreeParameter(nn.Parameter):
    """The class of a parameter while its unit is free. A use from outside its layer gathers the unit."""

    gather_unit: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        for each in () if name in _NEED_NO_VALUES else tree_leaves((args, kwargs)):
            if isinstance(each, cls):
                each.gather_unit()
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


class ParameterUnit:
    def __init__(
        self, specs: Sequence[TensorSpec], model: nn.Module, narrow: Mapping[str, str], device: torch.device
    ) -> None:
        """`narrow` has the dtypes of the parameters that are gathered in 16 bits."""
        self.specs = {each.name: each for each in sorted(specs, key=lambda each: each.role != "trained")}
        self.trained = [name for name, each in self.specs.items() if each.role == "trained"]
        self.parameters = {name: model.get_parameter(name) for name in self.specs}
        self._classes = {name: type(each) for name, each in self.parameters.items()}
        forms = (
            {"role": "trained", "dtype": narrow.get(name, each.dtype)} for name, each in self.specs.items()
        )
        self._layout = lay_out(
            tuple(map(lambda spec, form: spec.model_copy(update=form), self.specs.values(), forms))
        )
        self._size = self._layout.size + -self._layout.size % ALIGNMENT
        self._first = {name: each.detach() for name, each in self.parameters.items()}
        self.memory = torch.empty(self._size, dtype=torch.uint8, device=device)
        for piece in self._layout.pieces:
            self.parameters[piece.tensor.name].data = view_of(self.memory, piece).view(piece.tensor.shape)
        self.free()

    def take_part(self, rank: int, ranks: int) -> None:
        """Keep one of the parts, with its first values the first time."""
        self.parts = cut(self._layout, ranks)
        self.own = self.parts[rank]
        self.values: dict[str, torch.Tensor] = {}
        for piece in self.own.pieces:
            spec = self.specs[piece.tensor.name]
            values = self.memory.new_empty(piece.stop - piece.start, dtype=getattr(torch, spec.dtype))
            if self._first:
                values.copy_(self._first[spec.name].view(-1)[piece.start : piece.stop])
            self.values[spec.name] = values if spec.is_divisible else values.view(spec.shape)
        self._first = {}

    def own_pieces(self) -> Iterator[tuple[Piece, torch.Tensor]]:
        for piece in self.own.pieces:
            name = piece.tensor.name
            yield Piece(self.specs[name], piece.start, piece.stop, 0), self.values[name]

    def write_own_part(self, memory: torch.Tensor) -> None:
        for piece in self.own.pieces:
            view_of(memory, piece).copy_(self.values[piece.tensor.name].view(-1))

    def allocate(self) -> None:
        self.memory.untyped_storage().resize_(self._size)
        for name, parameter in self.parameters.items():
            parameter.__class__ = self._classes[name]

    def free(self) -> None:
        self.memory.untyped_storage().resize_(0)
        for parameter in self.parameters.values():
            parameter.__class__ = _FreeParameter


def layers_of(model: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, unless they share parameters."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            own = Counter(id(each) for _, each in child.named_parameters(remove_duplicate=False))
            is_member = isinstance(module, nn.ModuleList | nn.Sequential)
            if not is_member or isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield from within(child)
            elif own and all(uses[key] == count for key, count in own.items()):
                yield child

    return within(model)


def cast_by_autocast(layer: nn.Module) -> list[torch.Tensor]:
    """The weights that autocast would round to 16 bits anyway."""
    kinds = (each for each in layer.modules() if type(each).__name__ in _CAST_BY_AUTOCAST)
    weights = (dict(each.named_parameters(recurse=False)).get("weight") for each in kinds)
    return [each for each in weights if each is not None and each.dtype == torch.float32]
