"""What a script loops over: a step's batches, or an evaluation's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from paceline.base.errors import InputError
from paceline.model.metrics import exact_sum

_RESERVED = ("step", "epoch", "batches", "tokens", "seconds")
LoggedBatch = tuple[float, dict[str, float]]


@dataclass
class BatchLog:
    weight: float
    values: dict[str, Any] = field(default_factory=dict)

    def as_numbers(self) -> LoggedBatch:
        """Only here does a GPU have to catch up."""
        return self.weight, {name: float(value) for name, value in self.values.items()}


class BatchLoop:
    def __init__(self, run: Callable[[Any], Iterator[Any]]) -> None:
        """`run` is given this loop."""
        self._run = run
        self._batch: BatchLog | None = None
        self._means: dict[str, float] = {}

    def __iter__(self) -> Iterator[Any]:
        return self._run(self)

    @property
    def means(self) -> dict[str, float]:
        """Of each logged value, over all workers' batches by their weights. They are known after the loop."""
        if self._batch:
            raise InputError("`means` are known only after the loop over the batches")
        return self._means

    def log(self, **values: Any) -> None:
        """Within the loop, this batch's means. Outside it, values that every worker has, such as `lr`."""
        for name, value in values.items():
            if name in _RESERVED:
                raise InputError(f"Paceline logs {name} itself; choose another name")
            if (
                isinstance(value, str)
                or not hasattr(value, "__float__")
                or math.prod(getattr(value, "shape", ())) != 1
            ):
                raise InputError(
                    f"log takes one number for {name}, such as the batch's mean, not {value!r:.80}"
                )
            if not self._batch:
                self._means[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            else:
                self._batch.values[name] = (
                    value.detach().clone() if isinstance(value, torch.Tensor) else value
                )

    def weight(self, count: float | torch.Tensor) -> None:
        """How many targets this batch's loss is the mean of. By default, its rows."""
        if not self._batch:
            raise InputError("`weight` belongs to a batch; call it within the loop over the batches")
        if not 0 <= float(count) < math.inf:
            raise InputError(f"a batch's weight must be a count, not {count}")
        self._batch.weight = float(count)

    def _add_means(self, batches: Sequence[LoggedBatch]) -> None:
        for name in dict.fromkeys(name for _, values in batches for name in values):
            having = [(weight, values[name]) for weight, values in batches if weight and name in values]
            total = exact_sum(weight for weight, _ in having)
            self._means[name] = (
                exact_sum(weight * value for weight, value in having) / total if total else math.nan
            )


class Step(BatchLoop):
    """Iterating gives this worker's batches. Afterwards, `.grad` is the mean gradient of all the step's."""

    def __init__(
        self, run: Callable[[Self], Iterator[Any]], number: int, epoch: int, ends_epoch: bool
    ) -> None:
        super().__init__(run)
        self.number = number
        """It counts from 1."""
        self.epoch = epoch
        """It counts from 0."""
        self.ends_epoch = ends_epoch


class Evaluation(BatchLoop):
    """Iterating gives this worker's batches, with no gradients and with the modules in eval mode."""
