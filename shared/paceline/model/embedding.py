"""torch modules over a sparse table: they pull each distinct key once, and keep its gradient for a push."""

import copy
from collections.abc import Callable
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from paceline.base.errors import InputError
from paceline.model.pending_gradient import PendingGradient
from paceline.model.sparse_tables import JobTables
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.keys import Keys

KeysLike = torch.Tensor | NDArray[np.uint64] | NDArray[np.int64]


class TableClient(Protocol):
    """What these modules use of a `ParamClient`."""

    def table(self, name: str) -> Any: ...

    def pull_sparse(self, name: str, keys: Any, *, out: Any, training: bool) -> Any: ...


class TableModule(torch.nn.Module):
    """What `Embedding` and `EmbeddingBag` share. Rows come as float32, on the device of the keys."""

    def __init__(self, source: TableClient | JobTables, name: str) -> None:
        """`source` is a `ParamClient` in your own loop, and the recipe's `self.tables` in a job."""
        super().__init__()
        self.source, self.name = source, name
        self.pending: PendingGradient | None = None
        if isinstance(source, JobTables):
            self.config = source.config(name)
        else:
            self.config = source.table(name).result().sparse
            self.pending = PendingGradient()
            self.handle = self.pending.handle
        self.embedding_dim = self.config.dim
        self._is_frozen = False

    @property
    def learns(self) -> bool:
        is_frozen = not self.pending.handle.requires_grad if self.pending else self._is_frozen
        return self.training and not is_frozen

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._is_frozen = not requires_grad
        return super().requires_grad_(requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy reads and trains the same table."""
        memo[id(self.source)] = self.source
        if self.pending:
            memo[id(self.pending)] = fresh = PendingGradient()
            memo[id(self.handle)] = fresh.handle.requires_grad_(self.handle.requires_grad)
            fresh.handle.data = torch.zeros_like(self.handle)
        memo[id(self)] = twin = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def extra_repr(self) -> str:
        return f"{self.name!r}, dim={self.embedding_dim}"

    def _look_up(self, keys: KeysLike, clicks: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows of the distinct keys, and each key's place among them."""
        keys = _as_tensor(keys)
        unique, places = torch.unique(keys, return_inverse=True)
        wanted: Keys = unique.cpu().numpy().view(np.uint64)
        rows = self._pull(wanted).to(keys.device)
        if not (self.learns and torch.is_grad_enabled()):
            return rows, places
        flat = places.flatten().cpu().numpy()
        counted = None if clicks is None else clicks.detach().cpu().float().numpy().reshape(-1)
        shows = np.bincount(flat, minlength=len(wanted)).astype(np.float32)
        hits = np.zeros_like(shows) if counted is None else np.bincount(flat, counted, len(wanted))

        def keep(gradient: torch.Tensor) -> None:
            values = gradient.detach().to("cpu", copy=True).contiguous().numpy()
            self._keep(RowGradients(wanted, values, shows, hits.astype(np.float32)))

        anchor = self.source.anchors[self.name] if isinstance(self.source, JobTables) else self.handle
        return _PulledRows.apply(anchor, rows, keep), places  # type: ignore[no-untyped-call]

    def _pull(self, keys: Keys) -> torch.Tensor:
        rows = torch.empty(len(keys), self.embedding_dim, dtype=torch.float32, device="cpu")
        if isinstance(self.source, JobTables):
            self.source.read(self.name, keys, self.learns, rows.numpy())
        else:
            self.source.pull_sparse(self.name, keys, out=rows, training=self.learns).result()
        return rows

    def _keep(self, gradients: RowGradients) -> None:
        if isinstance(self.source, JobTables):
            self.source.add_gradients(self.name, gradients)
        elif self.pending:
            self.pending.add(gradients)

    def _save_to_state_dict(self, *_: Any) -> None:
        """The handle is no state, so a model has the same state_dict in a job and in a user's own loop."""

    def _load_from_state_dict(self, *_: Any) -> None:
        pass

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The handle follows the model to a device, but not to another dtype."""
        super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)  # type: ignore[no-untyped-call]
        return self


class Embedding(TableModule):
    """`torch.nn.Embedding` for any 64-bit keys. In `eval()` it creates no rows; unknown keys are zeros."""

    def forward(self, keys: KeysLike, clicks: torch.Tensor | None = None) -> torch.Tensor:
        """Each key counts as a show. `clicks` has the shape of `keys`, or of their leading axes."""
        rows, places = self._look_up(keys, _for_each_key(clicks, keys.shape))
        return functional.embedding(places, rows)


class EmbeddingBag(TableModule):
    """`torch.nn.EmbeddingBag` for any 64-bit keys: it pools each bag's rows."""

    def __init__(
        self, source: TableClient | JobTables, name: str, mode: Literal["sum", "mean", "max"] = "mean"
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise InputError(f'mode should be "sum", "mean" or "max", not {mode!r}')
        super().__init__(source, name)
        self.mode = mode

    def forward(
        self,
        keys: KeysLike,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        clicks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A bag is a row of `keys`, or starts at each of `offsets`, whose shape the result then follows."""
        if offsets is None:
            rows, places = self._look_up(keys, _for_each_key(clicks, keys.shape))
            return functional.embedding_bag(
                places, rows, mode=self.mode, per_sample_weights=per_sample_weights
            )
        starts = offsets.flatten()
        if (clicks := _for_each_key(clicks, offsets.shape)) is not None:
            clicks = clicks.flatten().repeat_interleave(starts.diff(append=starts.new_tensor([len(keys)])))
        rows, places = self._look_up(keys, clicks)
        pooled = functional.embedding_bag(
            places, rows, starts, mode=self.mode, per_sample_weights=per_sample_weights
        )
        return pooled.view(*offsets.shape, self.embedding_dim)


class _PulledRows(torch.autograd.Function):
    """Puts pulled rows into the graph behind `anchor`, and hands their gradient to `keep`."""

    @staticmethod
    def forward(
        context: Any, anchor: torch.Tensor, rows: torch.Tensor, keep: Callable[[torch.Tensor], None]
    ) -> torch.Tensor:
        context.keep, context.nothing = keep, torch.zeros_like(anchor)
        return rows.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        context.keep(gradient)
        return context.nothing, None, None


def _as_tensor(keys: KeysLike) -> torch.Tensor:
    tensor = torch.tensor(keys) if isinstance(keys, np.ndarray) else keys
    if tensor.dtype not in (torch.int64, torch.uint64, torch.int32):
        raise InputError(f"keys must be int64, uint64 or int32, not {tensor.dtype}")
    return tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor.long()


def _for_each_key(clicks: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor | None:
    if clicks is None:
        return None
    if tuple(clicks.shape) != tuple(shape[: clicks.ndim]):
        raise InputError(
            f"clicks of shape {list(clicks.shape)} do not match the leading axes of {list(shape)}"
        )
    return clicks.reshape(*clicks.shape, *[1] * (len(shape) - clicks.ndim)).expand(shape)
