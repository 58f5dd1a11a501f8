"""A script's data as a series of steps. None spans two epochs, so an epoch's last may be short."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import xxhash

from paceline.base.values import Json
from paceline.wire.tensors import bytes_of


class StepData(NamedTuple):
    epoch: int
    batches: int
    ends_epoch: bool


class Batches(Protocol):
    @property
    def epoch(self) -> int:
        """That of the next step."""

    def total_steps(self, batches_per_step: int, epochs: int) -> int | None: ...

    def identify(self) -> str:
        """A digest by which workers and launches know that they have the same data."""

    def next_step(self, batches_per_step: int) -> StepData: ...

    def get(self, index: int, workers: int) -> tuple[Any, int]:
        """A batch of the current step, and its rows. A worker's batches are `workers` apart."""

    def get_again(self, index: int) -> tuple[Any, int]:
        """Any worker's batch of the current step. It leaves alone what is loaded ahead."""

    def records(self, index: int) -> list[Json]:
        """Where that batch comes from."""

    def state_dict(self) -> Json: ...

    def load_state_dict(self, state: Json) -> None: ...

    def close(self) -> None: ...


def leaves_of(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | list | tuple):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves_of(each)
    else:
        yield batch


def digest_of(batch: Any) -> str:
    digest = xxhash.xxh3_64()
    for leaf in leaves_of(batch):
        if isinstance(leaf, torch.Tensor):
            digest.update(bytes_of(leaf.to_dense()))
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()
