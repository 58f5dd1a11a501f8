"""Ties a replica to flat memory: the weights that are pulled, and the bytes that are pushed.

Parameters are either views of the pulled weights, which costs no copy, or keep memory of their own, as they
must on a GPU or while those weights change under them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch

from paceline.model.replica import Replica
from paceline.tables.dense.views import view
from paceline_trainer.gradient_writer import GradientWriter
from paceline_trainer.overlap.parameter_access import before_first_access


class FlatBuffers:
    def __init__(self, replica: Replica, *, views: bool) -> None:
        self._replica, self._views, self._placement = replica, views, replica.placement
        self._parameters = dict(replica.model.named_parameters())
        self._weights: dict[str, torch.Tensor] = {}
        self.writer = GradientWriter(replica)
        self._pins = ExitStack()

    def bind(self, weights: Mapping[str, torch.Tensor], weights_copy: memoryview, pushed: memoryview) -> None:
        """`weights` are flat, and lie in `weights_copy` or on a shard. They may lack the frozen ones."""
        layout = self._replica.layout
        self._replica.forget_first_values()
        shapes = {piece.tensor.name: piece.tensor.shape for piece in layout.pieces}
        self._weights = {name: flat.view(shapes[name]) for name, flat in weights.items()}
        self.writer.targets = {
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
            self._unloaded = self.writer.trained
        for name in self.writer.buffers:
            self._replica.model.get_buffer(name).copy_(self._weights[name])

    @contextmanager
    def loading_on_access(self, wait_for: Callable[[str], None]) -> Iterator[None]:
        """As `load`, for weights that are still arriving."""

        def load_one(name: str) -> None:
            wait_for(name)
            if not self._views:
                self._parameters[name].data.copy_(self._weights[name], non_blocking=self._placement.is_cuda)

        for name in self.writer.buffers:
            wait_for(name)
        self.load(parameters=False)
        unloaded = {name: self._parameters[name] for name in self._unloaded}
        with before_first_access(self._replica.model, unloaded, load_one):
            yield
        self._unloaded = self.writer.trained

    @torch.no_grad()
    def write_change(self) -> None:
        """Make a push of how far the parameters have moved from the pulled weights, as a gradient."""
        for name in self.writer.trained:
            torch.sub(self._weights[name], self._parameters[name].cpu(), out=self.writer.targets[name])
        self.writer.write_buffers()

    def gradients(self) -> list[torch.Tensor]:
        return [self.writer.targets[name] for name in self.writer.trained]
