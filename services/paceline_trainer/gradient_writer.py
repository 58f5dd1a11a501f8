"""Computes a batch, and writes its gradient and its buffers into flat memory as they become ready."""

from collections.abc import Callable
from functools import partial

import torch

from paceline.model.replica import Parts, Replica
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.wire.messages.training import Figures


class GradientWriter:
    def __init__(self, replica: Replica) -> None:
        self.targets: dict[str, torch.Tensor] = {}
        """Where each trained parameter's gradient goes, and each buffer."""
        self.trained = [piece.tensor.name for piece in replica.layout.pieces if piece.is_trained]
        self.buffers = [each.tensor.name for each in replica.layout.moving_pieces if not each.is_trained]
        self._replica, self._placement = replica, replica.placement
        self._parameters = dict(replica.model.named_parameters())
        self._is_taking = False
        self._on_written: Callable[[str], None] | None = None
        self._taken: set[str] = set()
        self._fingerprint: Fingerprint | None = None
        for name in self.trained:
            self._parameters[name].register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    def write_gradient(
        self, parts: Parts, on_written: Callable[[str], None] | None = None
    ) -> tuple[Figures, tuple[str, ...]]:
        """Also returns the parameters that got no gradient. `on_written` hears of each of the others."""

        def backward(objective: torch.Tensor, is_last: bool) -> None:
            self._is_taking = is_last
            objective.backward()

        self._taken.clear()
        self._on_written = on_written
        self._fingerprint = Fingerprint() if self._replica.is_audited else None
        try:
            figures = self._replica.learn(parts, backward)
            for name in self.trained:  # Those that only an earlier micro-batch used are still there.
                self._take_gradient(name, self._parameters[name])
        except BaseException:
            self._replica.model.zero_grad()
            raise
        finally:
            self._is_taking = False
        unused = tuple(name for name in self.trained if name not in self._taken)
        for name in unused:
            self.targets[name].zero_()
        self.write_buffers()
        return self._replica.with_fingerprint(
            figures, self._fingerprint
        ) if self._fingerprint else figures, unused

    def audit(self, parts: Parts) -> Figures:
        figures, _ = self.write_gradient(parts)
        return self._replica.with_finiteness(figures, (self.targets[name] for name in self.trained))

    def write_buffers(self) -> None:
        for name in self.buffers:
            self.targets[name].copy_(self._replica.model.get_buffer(name).detach())
        self._placement.wait()

    def _take_gradient(self, name: str, parameter: torch.Tensor) -> None:
        """Moves a gradient while it is still in the cache, and frees its memory for the next."""
        if parameter.grad is None or not self._is_taking:
            return
        gradient, parameter.grad = parameter.grad.detach().to_dense(), None
        if self._fingerprint:
            self._fingerprint.add(name, gradient)
        if name in self._taken:
            self._placement.wait()
            self.targets[name].add_(gradient.to(self.targets[name].device))
        else:
            self._placement.copy_out(gradient, self.targets[name])
            self._taken.add(name)
        if self._on_written:
            self._on_written(name)
