"""One shard's part of a model, in stripes that are worked on side by side.

Trainers wait while a shard steps, so their cores are free. Stripes are cut as shards are, and so their
number changes no bit either.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.channel.memory import allocate
from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.tables.dense.layout import Layout, cut
from paceline.tables.dense.stripe import Stripe
from paceline.tables.dense.tensor_state import Wanted

T = TypeVar("T")


class DenseTable:
    def __init__(
        self, part: Layout, optimizer: str, memory: memoryview, threads: int = 1, *, averages: bool = False
    ) -> None:
        """`memory` holds the values. The calling thread counts among `threads`."""
        self.part = part
        self.memory = memory
        self.averaged = averaged = allocate(part.moving_size) if averages else None
        """The moving average, laid out as the values are."""
        self._stripes = [
            Stripe(each, optimizer, memory[each.offset :], averaged and averaged[each.offset :])
            for each in cut(part, threads)
        ]
        self._workers = ThreadPoolExecutor(max(threads - 1, 1), "stripe", torch.set_num_threads, (1,))

    def fold(self, batches: Sequence[tuple[memoryview, float]]) -> None:
        """Move the mean gradient by a share of the way to each batch's, in turn. A share of 1 starts anew."""
        self._each(lambda stripe: stripe.fold([(each[stripe.offset :], share) for each, share in batches]))

    def keep_buffers(self, pushed: memoryview) -> None:
        """Hold a batch's buffers, to become the model's with the step."""
        for stripe in self._stripes:
            stripe.keep_buffers(pushed[stripe.offset :])

    def squares(self) -> NDArray[np.float64]:
        """The mean gradient's sum of squares in each block."""
        return np.concatenate(self._each(Stripe.squares))

    def step(
        self, unused: Collection[str], clip_scale: float, lr_factor: float, average_share: float = 0.0
    ) -> None:
        self._each(lambda stripe: stripe.step(unused, clip_scale, lr_factor, average_share))

    def state(self, is_wanted: Wanted = lambda tensor: True) -> Iterator[Values]:
        """Views of all that a checkpoint holds, valid until the next step."""
        for stripe in self._stripes:
            yield from stripe.state(is_wanted)

    def restore(self, reader: CheckpointReader) -> None:
        self._each(lambda stripe: stripe.restore(reader))

    def _each(self, work: Callable[[Stripe], T]) -> list[T]:
        others = self._workers.map(work, self._stripes[1:])
        return [work(self._stripes[0]), *others]
