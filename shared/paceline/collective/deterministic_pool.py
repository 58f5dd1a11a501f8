"""Several threads for work whose bits must be those of one thread."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


class DeterministicPool:
    """torch would cut an operation anywhere among its threads. Here each of them runs whole operations."""

    def __init__(self, device: torch.device) -> None:
        self.count = torch.get_num_threads() if device.type == "cpu" else 1
        self._pool = ThreadPoolExecutor(self.count, "stripe", torch.set_num_threads, (1,))

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(self._pool.map(work, items) if self.count > 1 else map(work, items))
