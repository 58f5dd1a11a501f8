"""Moves each batch's gradients from a script's parameters into the ordered fold, and their mean back.

Within a step `.grad` adds up from one pass to the next until the script clears it, as in plain PyTorch.
Every batch starts from the buffers that its pass started with, and the first batch's are kept.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from paceline.base.errors import InputError
from paceline.client.training.embedding_tables import PackedRows
from paceline.client.training.peers import agree_on
from paceline.client.training.script_state import ScriptState
from paceline.collective.deterministic_pool import DeterministicPool
from paceline.collective.group import Group
from paceline.collective.ordered_fold import OrderedFold
from paceline.config.tensor_spec import TensorSpec
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.tables.dense.layout import lay_out
from paceline.wire.tensors import dtype_name


class BatchGradient(NamedTuple):
    """What the other workers need to know of a batch, beside the dense gradient itself."""

    note: bytes
    rows: list[PackedRows]
    cleared: list[str]
    """The objects whose `zero_grad` it called."""
    fingerprint: str = ""


class Gradients:
    def __init__(self, state: ScriptState, *, may_share: bool, is_audited: bool) -> None:
        self._is_audited = is_audited
        self._state, self._may_share, self._threads = state, may_share, DeterministicPool(state.device)
        submodules = dict.fromkeys(each for module in state.modules for each in module.modules())
        self._buffer_places = [
            (module._buffers, name)
            for module in submodules
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.numel() and name not in module._non_persistent_buffers_set
        ]
        """A script may put another tensor in a buffer's place."""
        self._starting_buffers = [each.clone() for each in self._buffers()]
        self._made_for: tuple[Group, int] | None = None
        self._cleared: list[str] = []

    def clear(self) -> None:
        """So that no worker brings a gradient into a step."""
        for parameter in self._state.parameters:
            parameter.grad = None
        self._state.tables.take_gradients()

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        """Sets aside what earlier passes have left. A `zero_grad` within a batch clears that too."""
        state = self._state
        state.trained.update(place for place, each in enumerate(state.parameters) if each.requires_grad)
        self._earlier = {each: each.grad for each in state.parameters if each.grad is not None}
        self._earlier_rows = state.tables.take_gradients()
        _copy(self._starting_buffers, self._buffers())
        self._are_buffers_used = False
        has_earlier = self._earlier or any(self._earlier_rows)
        watched = {
            name: each for name, each in state.objects.items() if has_earlier and hasattr(each, "zero_grad")
        }
        for name, each in watched.items():
            vars(each)["zero_grad"] = partial(self._note_clearing, name, each.zero_grad)
        try:
            yield
        finally:
            for each in watched.values():
                del vars(each)["zero_grad"]

    def fold_for(self, group: Group) -> OrderedFold:
        state = self._state
        if self._made_for != (group, len(state.trained)):
            state.tables.check_apart(agree_on(group, "the batches of a step", state.tables.servers))
            trained = {
                str(place): state.parameters[place]
                for place in sorted(state.trained)
                if state.parameters[place].numel()
            }
            buffers = {f"buffer {place}": each for place, each in enumerate(self._starting_buffers)}
            specs = (
                TensorSpec(
                    name=name,
                    dtype=dtype_name(each.dtype),
                    shape=each.shape,
                    role="trained" if name in trained else "buffer",
                )
                for name, each in (trained | buffers).items()
            )
            self._fold = OrderedFold(
                lay_out(tuple(specs)), group, state.device, self._threads, may_share=self._may_share
            )
            self._made_for, self._trained, self._buffer_names = (
                (group, len(state.trained)),
                trained,
                list(buffers),
            )
            self._frozen = [each for place, each in enumerate(state.parameters) if place not in state.trained]
        self._fold.begin()
        return self._fold

    def begin_batch(self) -> None:
        for parameter in self._earlier:
            parameter.grad = None
        if self._are_buffers_used:
            _copy(self._buffers(), self._starting_buffers)
        self._are_buffers_used, self._cleared = True, []
        self._versions = [each._version for each in self._state.parameters]

    def end_batch(self, weight: float, *, is_first: bool) -> BatchGradient:
        if self._versions != [each._version for each in self._state.parameters]:
            raise InputError(
                "a batch has changed a parameter in place. Do that after the loop over the step's batches."
            )
        if any(each.grad is not None and each.numel() for each in self._frozen):
            raise InputError(
                "a batch has unfrozen a parameter. Do that before the loop over the step's batches."
            )
        targets, gradients, unused = [], [], set()
        for name, parameter in self._trained.items():
            if (gradient := parameter.grad) is None:
                unused.add(name)
                self._fold.gradient[name].zero_()
            else:
                targets.append(self._fold.gradient[name])
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
                parameter.grad = None
        _copy(targets, gradients)
        fingerprint, rows = Fingerprint(), self._state.tables.take_gradients()
        for gradient in gradients if self._is_audited else ():
            fingerprint.add("", gradient)
        if is_first:
            _copy([self._fold.gradient[name] for name in self._buffer_names], self._buffers())
        return BatchGradient(
            self._fold.note(weight, unused),
            rows,
            self._cleared,
            fingerprint.hexdigest(weight, rows) if self._is_audited else "",
        )

    def is_mean_finite(self) -> bool:
        return bool(
            torch.nn.utils.get_total_norm(
                [self._fold.mean[name] for name in self._trained if name not in self._fold.unused]
            ).isfinite()
        )

    def norm(self) -> float:
        """Of the last batch's dense gradient."""
        return float(torch.nn.utils.get_total_norm([self._fold.gradient[name] for name in self._trained]))

    @torch.no_grad()
    def end_pass(self, batches: Sequence[BatchGradient], weights: Sequence[float]) -> None:
        cleared_by = {name for batch in batches for name in batch.cleared}
        cleared = {each for name in cleared_by for each in _parameters_of(self._state.objects[name])}
        self._earlier = {each: gradient for each, gradient in self._earlier.items() if each not in cleared}
        tables = zip(self._state.tables.pendings, self._earlier_rows, strict=True)
        earlier_rows = [None if pending.handle in cleared else rows for pending, rows in tables]
        for name, parameter in self._trained.items():
            mean, earlier = self._fold.mean[name], self._earlier.pop(parameter, None)
            if name in self._fold.unused:
                parameter.grad = earlier
            elif earlier is not None:
                parameter.grad = earlier.add_(mean)
            else:
                parameter.grad = torch.empty_like(parameter).copy_(mean)  # The script may keep it.
        _copy(self._buffers(), [self._fold.mean[name] for name in self._buffer_names])
        shares = [
            (batch.rows, weight / sum(weights))
            for batch, weight in zip(batches, weights, strict=True)
            if weight
        ]
        self._state.tables.put_gradients([(earlier_rows, 1.0), *shares])

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """For an evaluation, in which each worker sees other batches."""
        before = [each.clone() for each in self._buffers()]
        yield
        _copy(self._buffers(), before)

    def _note_clearing(
        self, name: str, zero_grad: Callable[..., None], *arguments: Any, **options: Any
    ) -> None:
        self._cleared.append(name)
        zero_grad(*arguments, **options)

    def _buffers(self) -> list[Any]:
        return [buffers[name] for buffers, name in self._buffer_places]


@torch.no_grad()
def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def _parameters_of(owner: Any) -> list[torch.Tensor]:
    if isinstance(owner, torch.nn.Module):
        return list(owner.parameters())
    return [each for group in getattr(owner, "param_groups", ()) for each in group["params"]]
