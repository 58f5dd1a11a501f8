"""A recipe's loss, or its losses by optimizer, as the one number to call `backward` on."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from paceline.base.errors import InputError, suggest
from paceline.model.embedding import TableModule
from paceline.model.placement import Placement
from paceline.model.recipe import Batch, Recipe, name_losses

Given = torch.Tensor | Mapping[str, torch.Tensor]
"""As the recipe returns them."""
Losses = dict[str, torch.Tensor]
"""As the metrics name them."""


_LONE_LOSS = (
    "the recipe's only loss, {loss!r}, also depends on the parameters of {owner!r}. To train those with it, "
    "return it as a tensor and not in a dict. To leave them, freeze them, or give {owner!r} a loss of "
    "torch.zeros(())."
)


class _WithGradient(torch.autograd.Function):
    """A zero that has the given gradient with respect to a leaf. It reads no value of the leaf."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(gradient)
        return torch.zeros((), device=gradient.device)

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.saved_tensors[0], None


class Objective:
    def __init__(
        self, recipe: Recipe, model: torch.nn.Module, placement: Placement, *, compile: bool
    ) -> None:
        self.loss_scale = 1.0
        self._recipe, self._model, self._placement = recipe, model, placement
        varies = True if recipe._data and recipe.data.has_text_fields else None  # Batches differ in width.
        self._loss = torch.compile(recipe.loss, dynamic=varies) if compile else recipe.loss

    def __call__(self, batch: Batch, scale: float) -> tuple[torch.Tensor, Losses]:
        return self.scaled(self.forward(batch), scale)

    def forward(self, batch: Batch) -> Given:
        with self._placement.autocast():
            given = self._loss(self._model, self._placement.move(batch))
        for loss in given.values() if isinstance(given, Mapping) and given else [given]:
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise TypeError(
                    f"`loss` must return a tensor with one element, or a dict of them: {given!r:.200}"
                )
        return given

    def scaled(self, given: Given, scale: float) -> tuple[torch.Tensor, Losses]:
        scale *= self.loss_scale
        if not isinstance(given, Mapping):
            return (given if scale == 1 else given * scale), {"loss": given.detach()}
        detached = {name: each.detach() for name, each in given.items()}
        return self._surrogate(given, scale), name_losses(detached)

    def _surrogate(self, losses: Mapping[str, torch.Tensor], scale: float) -> torch.Tensor:
        """A number whose gradient for each parameter is that of its own optimizer's loss.

        A parameter whose optimizer has no loss, such as a shared backbone's, gets that of their sum.
        """
        owned = self._leaves_by_owner()
        shared = {id(leaf): owner for owner in owned.keys() - losses.keys() for leaf in owned[owner]}
        unowned = [leaf for leaves in owned.values() for leaf in leaves if id(leaf) in shared]
        total = torch.zeros((), device=self._placement.device, requires_grad=True)
        for name, loss in losses.items():
            if name not in owned:
                raise InputError(
                    f"the recipe has a loss for {name!r}, but no parameter belongs to such an optimizer. "
                    f"{suggest(name, owned)} `optimizer_of` says which belongs to which."
                )
            if not loss.requires_grad:
                continue
            leaves = owned[name] + unowned
            gradients = torch.autograd.grad(loss * scale, leaves, retain_graph=True, allow_unused=True)
            for leaf, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None and len(losses) == 1 and id(leaf) in shared:
                    raise InputError(_LONE_LOSS.format(loss=name, owner=shared[id(leaf)]))
                if gradient is not None and leaf.numel():
                    total = total + _WithGradient.apply(leaf, gradient.to_dense())  # type: ignore[no-untyped-call]
        return total

    def _leaves_by_owner(self) -> dict[str, list[torch.Tensor]]:
        """A sparse table takes its gradient as its anchor's is computed."""
        modules = self._model.named_modules()
        tables = {each.name: name for name, each in modules if isinstance(each, TableModule)}
        anchors = [(name, self._recipe.tables.anchors[table]) for table, name in tables.items()]
        owned = defaultdict(list)
        for name, leaf in [*self._model.named_parameters(), *anchors]:
            if leaf.requires_grad:
                owned[self._recipe.optimizer_of(name)].append(leaf)
        return owned
