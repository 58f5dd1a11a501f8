"""A replica under DDP or FSDP2. It belongs to the recipe's thread."""

import math
import time
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from paceline.base.errors import InputError
from paceline.config.optimizer import OptimizerConfig
from paceline.service.spans import record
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


class Parallel(ABC):
    pieces: list[tuple[Piece, torch.Tensor]]
    """The parameters that this rank holds, or its parts of them."""

    def __init__(self, replica: Replica, optimizer: OptimizerConfig, group: distributed.ProcessGroup) -> None:
        self._replica, self._group = replica, group
        specs = optimizer.configure(replica.description.tensors)
        self._whole = [piece for piece in lay_out(specs).pieces if piece.tensor.role != "buffer"]

    @abstractmethod
    def backward(self, work: Callable[[], tuple[torch.Tensor, T]], *, is_last: bool) -> T:
        """After a rank's last pass of a step, the gradients are the mean over the ranks."""

    @abstractmethod
    def idle_passes(self, own: int, most: int) -> int:
        """How often a rank must `idle` after its `own` passes, when another makes the `most`."""

    @abstractmethod
    def idle(self, stand_in: MicroBatch) -> None:
        """Keep up with a pass that other ranks make."""

    @abstractmethod
    def run_without_gradients(self, work: Callable[[], T], *, counts: bool) -> T | None:
        """Run the model with no gradients. If the work does not count, it is done only to keep up."""

    @abstractmethod
    def take_gradients(self) -> None:
        """Move them to the tensors of `pieces`."""

    @abstractmethod
    def answers_for(self, name: str) -> bool:
        """Of each element that several ranks hold, one measures the gradient and saves the state."""


class Replicated(Parallel):
    def __init__(
        self, replica: Replica, optimizer: OptimizerConfig, group: distributed.ProcessGroup, *, is_fresh: bool
    ) -> None:
        """A replica that `is_fresh` gets no checkpoint, and so takes the first rank's values."""
        super().__init__(replica, optimizer, group)
        replica.model.to(replica.placement.device)
        self.pieces = [(piece, replica.model.get_parameter(piece.tensor.name)) for piece in self._whole]
        by_size = sorted(self._whole, key=lambda piece: -piece.stop)
        self._own = {piece.tensor.name for piece in by_size[group.rank() :: group.size()]}
        wrapper = _Wrapper(replica.model)
        # DDP reduces only once some parameter has a gradient, which a rank with no batch must have too.
        wrapper.anchor = self._anchor = nn.Parameter(torch.zeros((), device=replica.placement.device))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._wrapper = nn.parallel.DistributedDataParallel(
                wrapper,
                process_group=group,
                init_sync=is_fresh,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def backward(self, work: Callable[[], tuple[torch.Tensor, T]], *, is_last: bool) -> T:
        computed: list[float] = []

        def anchored() -> tuple[torch.Tensor, T]:
            nothing = 0 * self._anchor  # Autograd comes to it last, and from then on DDP only waits.
            nothing.register_hook(lambda _: computed.append(time.time()))
            objective, result = work()
            return objective + nothing, result

        with self._replica.refusing_parameter_writes(), nullcontext() if is_last else self._wrapper.no_sync():
            objective, result = self._wrapper(anchored)
            objective.backward()
        if is_last:
            record("reduce", None, computed[-1], time.time() - computed[-1])
        return result  # type: ignore[no-any-return]

    def idle_passes(self, own: int, most: int) -> int:
        return 1 if most and not own else 0

    def idle(self, stand_in: MicroBatch) -> None:
        self.backward(lambda: (torch.zeros_like(self._anchor), None), is_last=True)

    def run_without_gradients(self, work: Callable[[], T], *, counts: bool) -> T | None:
        with self._replica.refusing_parameter_writes():
            return work() if counts else None

    def take_gradients(self) -> None:
        pass

    def answers_for(self, name: str) -> bool:
        return name in self._own


class Sharded(Parallel):
    """Each rank keeps consecutive rows of every parameter, so its part is a range of the flat tensor."""

    def __init__(self, replica: Replica, optimizer: OptimizerConfig, group: distributed.ProcessGroup) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import FSDPModule, fully_shard

        super().__init__(replica, optimizer, group)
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

    def backward(self, work: Callable[[], tuple[torch.Tensor, T]], *, is_last: bool) -> T:
        """Every pass is reduced, since whole gradients are what there is no room for."""
        objective, result = self._wrapper(work)
        objective.backward()
        return result  # type: ignore[no-any-return]

    def idle_passes(self, own: int, most: int) -> int:
        return most - own

    def idle(self, stand_in: MicroBatch) -> None:
        self.backward(lambda: self._replica.objective(stand_in.batch, 0.0), is_last=True)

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

    def answers_for(self, name: str) -> bool:
        return True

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
