"""`EmbeddingOptimizer`: pushes the gradients of embeddings from a user's own loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import distributed

from paceline.base.errors import InputError, JobError
from paceline.model.embedding import TableModule
from paceline.model.pending_gradient import PendingGradient
from paceline.model.sparse_tables import JobTables
from paceline.tables.sparse.gradients import RowGradients

_LEAVE_OUT = "Give the other optimizer `embedding_optimizer.other_parameters(model)`."


class EmbeddingOptimizer(torch.optim.Optimizer):
    """`step()` pushes what `backward` has accumulated, and returns once the servers have applied it.

    The rule and its state live on the servers. There is a parameter group for each table, whose `lr` starts
    as the table's, so schedulers work. Under torch.distributed the ranks' mean gradient is pushed, once.

    Args:
        embeddings: `Embedding` and `EmbeddingBag` modules, or models that contain them.
        group: The ranks that step together. By default, all.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf` around `step`.

    def __init__(
        self,
        embeddings: torch.nn.Module | Iterable[torch.nn.Module],
        group: distributed.ProcessGroup | None = None,
    ) -> None:
        roots = [embeddings] if isinstance(embeddings, torch.nn.Module) else list(embeddings)
        found = dict.fromkeys(
            each for root in roots for each in root.modules() if isinstance(each, TableModule)
        )
        if not found:
            raise InputError("EmbeddingOptimizer needs modules that are or hold a paceline.Embedding")
        self._group = group
        self._tables: dict[tuple[Any, str], list[PendingGradient]] = {}
        rates = {}
        for module in found:
            if isinstance(module.source, JobTables) or module.pending is None:
                raise InputError("a job steps its own tables, so a recipe needs no EmbeddingOptimizer")
            self._tables.setdefault((module.source, module.name), []).append(module.pending)
            module.pending.handle.data.zero_()  # An initializer may have taken it for a weight.
            rates[module.source, module.name] = module.config.lr
        self._first_rates = list(rates.values())
        groups = [
            {"params": [each.handle for each in self._tables[key]], "lr": lr} for key, lr in rates.items()
        ]
        super().__init__(groups, {})

    def other_parameters(self, model: torch.nn.Module) -> list[torch.nn.Parameter]:
        """The model's parameters for your dense optimizer: all but the embeddings' handles."""
        handles = {each.handle for pendings in self._tables.values() for each in pendings}
        return [parameter for parameter in model.parameters() if parameter not in handles]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for pendings in self._tables.values():
            for pending in pendings:
                pending.clear()
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if float(getattr(self, "found_inf", 0)):
            return loss
        if distributed.is_available() and distributed.is_initialized():
            self._push_together()
        else:
            self._push([self._take(pendings) for pendings in self._tables.values()])
        return loss

    def _take(self, pendings: list[PendingGradient]) -> RowGradients | None:
        for pending in (each for each in pendings if each.is_in_another_optimizer):
            if hasattr(self, "found_inf"):
                raise InputError(
                    f"an embedding is in two optimizers, so GradScaler unscales it twice. {_LEAVE_OUT}"
                )
            if pending.was_discarded:
                raise InputError(
                    f"another optimizer's zero_grad has cleared an embedding's gradient. {_LEAVE_OUT}"
                )
        scale = getattr(self, "grad_scale", None)
        taken = [gradients for pending in pendings if (gradients := pending.take())]
        return RowGradients.join(taken).times(1 if scale is None else 1 / float(scale)) if taken else None

    def _push(self, gradients: list[RowGradients | None]) -> None:
        tables = zip(self._tables, self.param_groups, self._first_rates, gradients, strict=True)
        pushing = [
            (*key, group["lr"] / first if first else 1, each) for key, group, first, each in tables if each
        ]
        for _, name, _, each in pushing:
            if not np.isfinite(each.values).all():
                raise InputError(f"the gradient of table {name!r} is not finite, so nothing was pushed")
        pushes = [
            client.push_sparse_gradient(
                name, each.keys, each.values, shows=each.shows, clicks=each.clicks, lr_factor=float(factor)
            )
            for client, name, factor, each in pushing
        ]
        for push in pushes:
            push.result()

    def _push_together(self) -> None:
        """The first rank pushes for all, and no rank goes on to pull before that."""
        device = self.param_groups[0]["params"][0].device
        with _all_or_none(self._group, device):
            own = [self._take(pendings) for pendings in self._tables.values()]
        means = [_gather(each, self._group, device) for each in own]
        with _all_or_none(self._group, device):
            if distributed.get_rank(self._group) == 0:
                self._push(means)


@contextmanager
def _all_or_none(group: distributed.ProcessGroup | None, device: torch.device) -> Iterator[None]:
    """The ranks leave the block together, and all raise if one does."""
    failures = torch.ones(1, device=device)
    try:
        yield
        failures.zero_()
    finally:
        distributed.all_reduce(failures, group=group)
    if failures:
        raise JobError("another rank could not step the embeddings; its error says why")


def _gather(
    own: RowGradients | None, group: distributed.ProcessGroup | None, device: torch.device
) -> RowGradients | None:
    """The mean of all ranks' gradients. Each key travels as two words in front of its floats."""
    ranks = distributed.get_world_size(group)
    shapes = [torch.zeros(2, dtype=torch.int64, device=device) for _ in range(ranks)]
    distributed.all_gather(shapes, shapes[0].new_tensor(own.values.shape if own else (0, 0)), group)
    most, dim = torch.stack(shapes).amax(0).tolist()
    if not most:
        return None
    words = np.zeros((most, 4 + dim), np.int32)
    if own:
        columns = (own.keys.view(np.int32).reshape(-1, 2), *(each.view(np.int32) for each in own[1:]))
        words[: len(own.keys)] = np.column_stack(columns)
    padded = [torch.empty(words.shape, dtype=torch.int32, device=device) for _ in range(ranks)]
    distributed.all_gather(padded, torch.from_numpy(words).to(device), group)
    rows = np.concatenate(
        [each[: shape[0]].cpu().numpy() for each, shape in zip(padded, shapes, strict=True)]
    )
    floats = (each.copy().view(np.float32) for each in (rows[:, 2:-2], rows[:, -2], rows[:, -1]))
    return RowGradients(rows[:, :2].copy().view(np.uint64)[:, 0], *floats).times(1 / ranks)
