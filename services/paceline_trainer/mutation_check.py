"""Notices a recipe's writes to its parameters through `.data`, which torch's version counters miss.

Such a write would stay with one trainer, and the weights would depend on who computed which batch. A large
model is not hashed whole around every batch: its parts take turns, which delays all batches alike.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from xxhash import xxh3_64_intdigest

from paceline.base.errors import InputError
from paceline.model.replica import CHANGES_PARAMETERS
from paceline.wire.tensors import bytes_of

_PART_ELEMENTS = 1 << 18
_SHARE = 0.002
"""Of a batch's time: what the hashing before the next one may take, and as much again after it."""


class MutationCheck:
    """It belongs to the recipe's thread."""

    def __init__(self) -> None:
        self._parts: deque[torch.Tensor] = deque()
        self._seconds = 0.0

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        flat = (each.detach().permute(each.dim_order()).reshape(-1) for each in parameters)
        self._parts = deque(part for each in flat for part in each.split(_PART_ELEMENTS))

    @contextmanager
    def checking(self, *, wholly: bool = False) -> Iterator[None]:
        began, before = time.monotonic(), []
        stop = math.inf if wholly else began + self._seconds
        for part in self._parts:
            before.append(_digest(part))
            if time.monotonic() > stop:
                break
        yield
        if before != [_digest(part) for part in islice(self._parts, len(before))]:
            raise InputError(CHANGES_PARAMETERS)
        self._parts.rotate(-len(before))
        self._seconds = _SHARE * (time.monotonic() - began)


def _digest(part: torch.Tensor) -> int:
    return xxh3_64_intdigest(bytes_of(part))
