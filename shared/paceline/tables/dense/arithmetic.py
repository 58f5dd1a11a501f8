"""The arithmetic of a step, which shards and ranks share so that they come to the same bits.

On a CPU, call these on one thread, and on pieces that are cut between blocks.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.tables.dense.layout import BLOCK

_TILE = 48 * BLOCK
"""Elements that are widened to float64 at a time: few enough to stay in the cache."""


def fold_into(mean: torch.Tensor, gradients: Iterable[tuple[torch.Tensor, float]]) -> None:
    """Move the mean by a share of the way to each gradient, in turn. A share of 1 starts anew."""
    so_far = mean
    for gradient, share in gradients:
        so_far = gradient if share == 1 else torch.lerp(so_far, gradient, share, out=mean)
    if so_far is not mean:
        mean.copy_(so_far)


def block_squares(tensors: Iterable[torch.Tensor]) -> NDArray[np.float64]:
    """The sum of squares in each block of each flat tensor."""
    sums, tile = [np.empty(0)], np.empty(_TILE)
    for values in tensors:
        if values.device.type != "cpu":
            sums.append(_squares_on_device(values))
            continue
        numbers = _as_numpy(values)
        for start in range(0, len(numbers), _TILE):
            count = min(len(numbers) - start, _TILE)
            blocks = tile[: count + -count % BLOCK]
            blocks[:count], blocks[count:] = numbers[start : start + count], 0
            sums.append(np.vecdot(blocks.reshape(-1, BLOCK), blocks.reshape(-1, BLOCK)))
    return np.concatenate(sums)


def _squares_on_device(values: torch.Tensor) -> NDArray[np.float64]:
    """A reduction's order may depend on how many blocks there are. Adding halves has only one order."""
    sums = []
    for part in values.split(64 * _TILE):
        blocks = (
            torch.nn.functional.pad(part.abs().double(), (0, -len(part) % BLOCK)).view(-1, BLOCK).square_()
        )
        while blocks.shape[1] > 1:
            blocks = torch.add(*blocks.chunk(2, dim=1))
        sums.append(blocks.view(-1))
    return torch.cat(sums).cpu().numpy()


def _as_numpy(values: torch.Tensor) -> NDArray[Any]:
    """With the same squares. numpy lacks bfloat16, and is slow with float16."""
    real = values.abs() if values.is_complex() else values
    return (real.float() if real.element_size() < 4 else real).numpy()


@contextmanager
def on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
