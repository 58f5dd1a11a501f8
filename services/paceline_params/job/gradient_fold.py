"""The open step on one shard: it folds the batches' gradients into their weighted mean.

Batches are folded in the order of their indices, whatever order they arrive in, and each only once.
One that comes early is kept, so that its sender is free as soon as `add` returns.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol

from paceline.base.errors import MessageError
from paceline.channel.memory import BufferPool
from paceline.wire.messages.parameters import Push


class Accumulator(Protocol):
    def fold(self, batches: Sequence[tuple[memoryview, float]]) -> None: ...
    def keep_buffers(self, pushed: memoryview) -> None: ...


class Fold:
    def __init__(self, first: Push, table: Accumulator, pool: BufferPool, trained: frozenset[str]) -> None:
        self.generation = first.generation
        self.unused = trained
        """The parameters that no batch has used so far."""
        self.batches: list[Push] = []
        """Those that have targets, in order."""
        self._count = first.count
        self._table = table
        self._pool = pool
        self._next = 0
        self._weight = 0.0
        self._early: dict[int, tuple[Push, memoryview]] = {}

    @property
    def is_complete(self) -> bool:
        return self._next == self._count

    @property
    def is_empty(self) -> bool:
        """Whether no batch had any targets, so that there is no gradient."""
        return self._weight == 0

    def add(self, push: Push, pushed: memoryview) -> None:
        if push.count != self._count:
            raise MessageError(f"batch {push.index} of {push.count} is not in a step of {self._count}")
        if push.index < self._next or push.index in self._early:
            return
        # The first would only be copied into the mean, a pass that waiting for the second saves.
        is_alone = push.index == 0 and self._count > 1 and 1 not in self._early
        is_early = any(each not in self._early for each in range(self._next, push.index))
        if is_early or (is_alone and self._pool.is_own(pushed)):
            self._early[push.index] = (push, self._pool.keep(pushed))
            return
        before = [self._early.pop(index) for index in range(self._next, push.index)]
        following = takewhile(self._early.__contains__, range(push.index + 1, self._count))
        after = [self._early.pop(index) for index in following]
        self._fold([*before, (push, pushed), *after])
        for _, kept in (*before, *after):
            self._pool.give_back(kept)

    def _fold(self, pushes: list[tuple[Push, memoryview]]) -> None:
        shares = []
        for push, pushed in pushes:
            if push.index == 0:
                self._table.keep_buffers(pushed)
            if push.weight:
                self._weight += push.weight
                self.batches.append(push)
                shares.append((pushed, push.weight / self._weight))
                self.unused &= frozenset(push.unused)
        self._table.fold(shares)
        self._next += len(pushes)
