"""The gradient that an embedding holds between `backward` and its push, in a user's own loop.

Its size changes with every batch, so it cannot be a parameter's `grad`. A parameter of two elements, the
*handle*, stands in for it among the model's:

    handle.grad = [the gradient's norm, a tiny constant]

So `clip_grad_norm_` counts the right norm, GradScaler sees an overflow, and DistributedDataParallel gives all
ranks the same norm to clip by. Whatever they multiply by shows in the constant, and `zero_grad` clears it.
"""

from collections.abc import Sequence

import torch

from paceline.base.errors import InputError
from paceline.tables.sparse.gradients import RowGradients, summed

_PROBE = 2.0**-50
"""Too small to count in a norm, and large enough for float32 to scale exactly."""


class PendingGradient:
    def __init__(self) -> None:
        self.handle = torch.nn.Parameter(torch.zeros(2, dtype=torch.float32))
        self.handle.register_hook(self._after_backward)
        self._fresh: list[RowGradients] = []
        self._held: RowGradients | None = None
        self._norm = 0.0
        self._was_left_out = False

    @property
    def was_discarded(self) -> bool:
        """Whether a gradient was cleared before it was taken."""
        return self._held is not None and self._factor() == 0

    @property
    def is_in_another_optimizer(self) -> bool:
        """Nothing else moves the handle from zero between two steps."""
        return bool(self.handle.any())

    def add(self, gradients: RowGradients) -> None:
        self._fresh.append(gradients)

    def put(self, parts: Sequence[RowGradients]) -> None:
        """After a `take`: hold their sum, as if one `backward` had given it."""
        self._fresh = list(parts)
        self.handle.grad = self._after_backward(self.handle.detach()) if parts else None

    def take(self) -> RowGradients | None:
        held, factor, grad = self._held, self._factor(), self.handle.grad
        was_left_out = self._was_left_out or (held is None and factor != 0)
        is_lost = held is not None and factor == 0 and grad is not None and bool(grad[0])
        self.clear()
        if was_left_out:
            raise InputError(
                "an embedding was used by other ranks and not by this one. "
                "Under DistributedDataParallel call it on every rank, with no keys if need be."
            )
        if is_lost:
            raise InputError(
                "an embedding's gradient is not finite, or a hook has cast its handle's to float16"
            )
        return held.times(factor) if held and factor else None

    def clear(self) -> None:
        self._held, self._norm, self._was_left_out = None, 0.0, False
        if self.handle.grad is not None:
            self.handle.grad.zero_()

    def _factor(self) -> float:
        return 0.0 if self.handle.grad is None else float(self.handle.grad[1]) / _PROBE

    def _after_backward(self, nothing: torch.Tensor) -> torch.Tensor:
        """Runs once for each `backward`. What it returns is added to the handle's gradient."""
        if not self._fresh:  # The handle was reached some other way, as by a penalty on all parameters.
            return torch.zeros_like(nothing)
        factor = self._factor()
        self._was_left_out |= self._held is None and factor != 0
        earlier = [self._held.times(factor)] if self._held and factor else []
        self._held, self._fresh = summed(RowGradients.join([*earlier, *self._fresh])), []
        before = self._norm * factor if earlier else 0.0
        self._norm = float(torch.from_numpy(self._held.values).norm())
        return nothing.new_tensor([self._norm - before, (1 - factor) * _PROBE])
