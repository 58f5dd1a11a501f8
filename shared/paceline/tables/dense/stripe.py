"""A run of a model's blocks: their values, the mean gradient of the open step, and the optimizer's state.

Every operation runs piece by piece on one thread, which is what keeps the bits independent of the cuts.
`DenseTable` describes the methods.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.channel.memory import allocate
from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.tables.dense.layout import BLOCK, Layout
from paceline.tables.dense.tensor_state import TensorState
from paceline.tables.dense.views import view

_TILE_BLOCKS = 48
"""Blocks that are widened to float64 at a time: few enough to stay in the cache."""


class Stripe:
    def __init__(self, part: Layout, optimizer: str, memory: memoryview) -> None:
        self.offset = part.offset
        folded = allocate(part.moving_size)
        self._values = {piece.tensor.name: view(memory, piece) for piece in part.pieces}
        self._trained = [(piece, view(folded, piece)) for piece in part.pieces if piece.is_trained]
        self._buffers = [
            (piece, view(folded, piece)) for piece in part.pieces if piece.tensor.role == "buffer"
        ]
        self._state = TensorState(optimizer, ((each, self._values[each.tensor.name]) for each in part.pieces))
        self._tile = np.frombuffer(allocate(8 * _TILE_BLOCKS * BLOCK), np.float64)

    def fold(self, batches: Sequence[tuple[memoryview, float]]) -> None:
        """Each piece takes all batches while it is in the cache."""
        for piece, mean in self._trained:
            so_far = mean
            for pushed, share in batches:
                gradient = view(pushed, piece)
                so_far = gradient if share == 1 else torch.lerp(so_far, gradient, share, out=mean)
            if so_far is not mean:
                mean.copy_(so_far)

    def keep_buffers(self, pushed: memoryview) -> None:
        for piece, kept in self._buffers:
            kept.copy_(view(pushed, piece))

    def squares(self) -> NDArray[np.float64]:
        sums = [np.empty(0)]
        for _, mean in self._trained:
            numbers = _as_numpy(mean)
            for start in range(0, len(numbers), len(self._tile)):
                count = min(len(numbers) - start, len(self._tile))
                blocks = self._tile[: count + -count % BLOCK]
                blocks[:count], blocks[count:] = numbers[start : start + count], 0
                sums.append(np.vecdot(blocks.reshape(-1, BLOCK), blocks.reshape(-1, BLOCK)))
        return np.concatenate(sums)

    def step(self, unused: Collection[str], clip_scale: float, lr_factor: float) -> None:
        for piece, mean in self._trained:
            self._values[piece.tensor.name].grad = None if piece.tensor.name in unused else mean
        self._state.step(lr_factor, clip_scale)
        for piece, kept in self._buffers:
            self._values[piece.tensor.name].copy_(kept)

    def state(self) -> Iterator[Values]:
        return self._state.state()

    def restore(self, reader: CheckpointReader) -> None:
        self._state.restore(reader)


def _as_numpy(values: torch.Tensor) -> NDArray[Any]:
    """With the same squares. numpy lacks bfloat16, and is slow with float16."""
    real = values.abs() if values.is_complex() else values
    return (real.float() if real.element_size() < 4 else real).numpy()
