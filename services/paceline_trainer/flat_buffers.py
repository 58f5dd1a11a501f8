"""Ties a replica to flat memory: the weights that are pulled, and the bytes that are pushed.

Parameters are either views of the pulled weights, which costs no copy, or keep memory of their own, as they
must on a GPU or while those weights change under them.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch

from paceline.tables.dense.views import view
from paceline.wire.messages.training import Figures
from paceline_trainer.replica import Parts, Replica


class FlatBuffers:
    def __init__(self, replica: Replica, *, views: bool) -> None:
        self._replica, self._views, self._placement = replica, views, replica.placement
        self._parameters = dict(replica.model.named_parameters())
        self._weights: dict[str, torch.Tensor] = {}
        self._pushed: dict[str, torch.Tensor] = {}
        self._pins = ExitStack()
        self._is_taking = False
        self._taken: set[str] = set()
        self._trained = [piece.tensor.name for piece in replica.layout.pieces if piece.is_trained]
        self._buffers = [each.tensor.name for each in replica.layout.moving_pieces if not each.is_trained]
        for name in self._trained:
            self._parameters[name].register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    def bind(self, weights: Mapping[str, torch.Tensor], weights_copy: memoryview, pushed: memoryview) -> None:
        """`weights` are flat, and lie in `weights_copy` or on a shard. They may lack the frozen ones."""
        layout = self._replica.layout
        self._replica.forget_first_values()
        shapes = {piece.tensor.name: piece.tensor.shape for piece in layout.pieces}
        self._weights = {name: flat.view(shapes[name]) for name, flat in weights.items()}
        self._pushed = {
            each.tensor.name: view(pushed, each).view(each.tensor.shape) for each in layout.moving_pieces
        }
        self._unloaded = [name for name in weights if name in self._parameters]
        for name in self._unloaded if self._views else ():
            self._parameters[name].data = self._weights[name]
        self._pins.close()
        for memory in (weights_copy[: layout.moving_size], pushed):
            self._pins.enter_context(self._placement.pinned(memory))

    @torch.no_grad()
    def load(self, *, parameters: bool) -> None:
        """Give the model the pulled buffers, and the `parameters` if they are new."""
        if parameters and not self._views:
            for name in self._unloaded:
                self._parameters[name].copy_(self._weights[name], non_blocking=self._placement.is_cuda)
            self._unloaded = self._trained
        for name in self._buffers:
            self._replica.model.get_buffer(name).copy_(self._weights[name])

    def write_gradient(self, parts: Parts) -> tuple[Figures, tuple[str, ...]]:
        """Compute a batch's push. Also returns the parameters that got no gradient."""

        def take_from_now_on() -> None:
            self._is_taking = True

        self._taken.clear()
        try:
            figures = self._replica.learn(parts, take_from_now_on)
            for name in self._trained:  # Those that only an earlier micro-batch used are still there.
                self._take_gradient(name, self._parameters[name])
        except BaseException:
            self._replica.model.zero_grad()
            raise
        finally:
            self._is_taking = False
        unused = tuple(name for name in self._trained if name not in self._taken)
        for name in unused:
            self._pushed[name].zero_()
        self._write_buffers()
        return figures, unused

    @torch.no_grad()
    def write_change(self) -> None:
        """Make a push of how far the parameters have moved from the pulled weights, as a gradient."""
        for name in self._trained:
            torch.sub(self._weights[name], self._parameters[name].cpu(), out=self._pushed[name])
        self._write_buffers()

    def gradients(self) -> list[torch.Tensor]:
        return [self._pushed[name] for name in self._trained]

    def _write_buffers(self) -> None:
        for name in self._buffers:
            self._pushed[name].copy_(self._replica.model.get_buffer(name).detach())
        self._placement.wait()

    def _take_gradient(self, name: str, parameter: torch.Tensor) -> None:
        """Moves a gradient while it is still in the cache, and frees its memory for the next."""
        if parameter.grad is None or not self._is_taking:
            return
        gradient, parameter.grad = parameter.grad.detach().to_dense(), None
        if name in self._taken:
            self._placement.wait()
            self._pushed[name].add_(gradient.cpu())
        else:
            self._placement.copy_out(gradient, self._pushed[name])
            self._taken.add(name)
