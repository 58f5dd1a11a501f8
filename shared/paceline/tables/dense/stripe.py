"""A run of a model's blocks: their values, the mean gradient of the open step, and the optimizer's state.

Every operation runs piece by piece on one thread, which is what keeps the bits independent of the cuts.
`DenseTable` describes the methods.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.channel.memory import allocate
from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.tables.dense.arithmetic import block_squares, fold_into
from paceline.tables.dense.layout import Layout, Piece
from paceline.tables.dense.tensor_state import TensorState, Wanted
from paceline.tables.dense.views import view


class Stripe:
    def __init__(self, part: Layout, optimizer: str, memory: memoryview, averaged: memoryview | None) -> None:
        self.offset = part.offset
        folded = allocate(part.moving_size)
        self._values = {piece.tensor.name: _shaped(view(memory, piece), piece) for piece in part.pieces}
        self._trained = [(piece, view(folded, piece)) for piece in part.pieces if piece.is_trained]
        self._buffers = [
            (piece, view(folded, piece)) for piece in part.pieces if piece.tensor.role == "buffer"
        ]
        averages = {
            each.tensor.name: _shaped(view(averaged, each), each) for each, _ in self._trained if averaged
        }
        pieces = ((each, self._values[each.tensor.name]) for each in part.pieces)
        self._state = TensorState(optimizer, pieces, averages)

    def fold(self, batches: Sequence[tuple[memoryview, float]]) -> None:
        """Each piece takes all batches while it is in the cache."""
        for piece, mean in self._trained:
            fold_into(mean, ((view(pushed, piece), share) for pushed, share in batches))

    def keep_buffers(self, pushed: memoryview) -> None:
        for piece, kept in self._buffers:
            kept.copy_(view(pushed, piece))

    def squares(self) -> NDArray[np.float64]:
        return block_squares(mean for _, mean in self._trained)

    def step(
        self, unused: Collection[str], clip_scale: float, lr_factor: float, average_share: float
    ) -> None:
        for piece, mean in self._trained:
            self._values[piece.tensor.name].grad = (
                None if piece.tensor.name in unused else _shaped(mean, piece)
            )
        self._state.step(lr_factor, clip_scale, average_share)
        for piece, kept in self._buffers:
            self._values[piece.tensor.name].copy_(kept)

    def state(self, is_wanted: Wanted) -> Iterator[Values]:
        return self._state.state(is_wanted)

    def restore(self, reader: CheckpointReader) -> None:
        self._state.restore(reader)


def _shaped(flat: torch.Tensor, piece: Piece) -> torch.Tensor:
    return flat if piece.tensor.is_divisible else flat.view(piece.tensor.shape)
