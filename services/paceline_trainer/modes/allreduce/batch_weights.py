"""What the ranks must know of each other's batches. It travels while the first forward pass runs."""

from typing import Self

import torch
from torch import distributed

from paceline.service.spans import span


class BatchWeights:
    def __init__(self, group: distributed.ProcessGroup, weight: float, passes: int) -> None:
        self._table = torch.zeros(2, group.size(), dtype=torch.float64)
        self._table[:, group.rank()] = torch.tensor([weight, passes], dtype=torch.float64)
        self._sent = distributed.all_reduce(self._table, group=group, async_op=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A group with a collective in flight would block whichever thread frees it."""
        self._sent.wait()

    @property
    def mean_weight(self) -> float:
        return float(self._received()[0].mean())

    @property
    def most_passes(self) -> int:
        return int(self._received()[1].max())

    def _received(self) -> torch.Tensor:
        """No `cached_property`: under Python 3.11 it would hold up later groups while this one is stuck."""
        with span("reduce"):
            self._sent.wait()
        return self._table
