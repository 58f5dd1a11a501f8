"""A replica under FSDP2. It belongs to the recipe's thread."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from paceline.base.errors import InputError
from paceline.config.optimizer import OptimizerConfig
from paceline.tables.dense.layout import Piece, lay_out
from paceline_trainer.replica import MicroBatch, Replica

T = TypeVar("T")


class _Wrapper(nn.Module):
    """Both wrap a module's `forward`, while a recipe may use its model in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class ShardedModel:
    """Each rank keeps consecutive rows of every parameter, so its part is a range of the flat tensor."""

    def __init__(self, replica: Replica, optimizer: OptimizerConfig, group: distributed.ProcessGroup) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import FSDPModule, fully_shard

        self._replica, self._group = replica, group
        specs = optimizer.configure(replica.description.tensors)
        self._whole = [piece for piece in lay_out(specs).pieces if piece.tensor.role != "buffer"]
        if scalar := next((piece.tensor.name for piece in self._whole if not piece.tensor.shape), None):
            raise InputError(
                f'FSDP cannot cut {scalar}, which has no axis. Give it one, or set train.parallel = "ddp".'
            )
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise InputError(
                f"the FSDP of torch {torch.__version__} cannot reduce parameters that a rank has not used. "
                'Install torch 2.13 or newer, or set train.parallel = "ddp".'
            )
        replica.objective.allows_several = False
        mesh = DeviceMesh.from_group(group, replica.placement.device.type)
        for block in _blocks(replica.model):
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
        self._wrapper: Any = fully_shard(_Wrapper(replica.model), mesh=mesh, reshard_after_forward=True)
        self._wrapper.set_reduce_scatter_unused_params(True)
        self._parameters: dict[str, Any] = dict(replica.model.named_parameters())
        self.pieces = [own for piece in self._whole if (own := self._own_part(piece))]

    def backward(self, work: Callable[[], tuple[torch.Tensor, T]]) -> T:
        """Every pass is reduced, since whole gradients are what there is no room for."""
        objective, result = self._wrapper(work)
        objective.backward()
        return result  # type: ignore[no-any-return]

    def idle(self, stand_in: MicroBatch) -> None:
        self.backward(lambda: self._replica.objective(stand_in.batch, 0.0))

    @torch.no_grad()
    def run_without_gradients(self, work: Callable[[], T], *, counts: bool) -> T | None:
        result: T = self._wrapper(work)
        return result if counts else None

    def take_gradients(self) -> None:
        for piece, values in self.pieces:
            gradient = self._parameters[piece.tensor.name].grad
            values.grad = None if gradient is None else gradient.to_local()
        for parameter in self._parameters.values():
            parameter.grad = None

    def _own_part(self, whole: Piece) -> tuple[Piece, torch.Tensor] | None:
        values, rows = self._parameters[whole.tensor.name].detach().to_local(), whole.tensor.shape[0]
        start = self._group.rank() * math.ceil(rows / self._group.size()) * (whole.stop // rows)
        return (Piece(whole.tensor, start, start + values.numel(), 0), values) if values.numel() else None


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """What is gathered one at a time: the members of the outermost lists, unless they share parameters."""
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
