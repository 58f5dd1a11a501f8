"""The batches of a user's DataLoader, each a pure function of the seed, its epoch and its place in that.

The sampler is run once for each epoch, under the epoch's seed. A second DataLoader, with the first one's
settings, then loads only the batches that this worker will be asked for, each under its own seed.
"""

import copy
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.client.training.batches import StepData, digest_of, leaves_of
from paceline.model.determinism import batch_seed, seed_everything

_GLOBAL_GENERATORS = "Draw from the global generators of torch, numpy or random, which Paceline seeds."
_ENDLESS = 100
"""A sampler with no length is taken for endless once it has given this many batches for each record."""


class _BatchIndices(NamedTuple):
    epoch: int
    seed: int
    indices: Any


class _SeededBatches(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._init_worker = loader.collate_fn, loader.worker_init_fn
        self._is_batched, self._epoch = loader.batch_sampler is not None, -1

    def __getitem__(self, request: _BatchIndices) -> Any:
        dataset, indices = self._dataset, request.indices
        if request.epoch != self._epoch and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(request.epoch)
        self._epoch = request.epoch
        seed_everything(request.seed)
        if not self._is_batched:
            return self._collate(dataset[indices])
        many = getattr(dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [dataset[each] for each in indices])

    def start_worker(self, number: int) -> None:
        """A signal to the whole process group must leave the step under way its data."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init_worker:
            self._init_worker(number)


def _exit_when_the_parent_says() -> None:
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)


def _copied(values: list[Any]) -> list[Any]:
    return [each.copy() if type(each) is list else each for each in values]


def _as_it_is(batch: Any) -> Any:
    return batch


class DataLoaderBatches:
    def __init__(self, loader: DataLoader[Any], seed: int, *, is_training: bool) -> None:
        if isinstance(loader.dataset, IterableDataset):
            raise InputError(
                f"{type(loader.dataset).__name__} is an IterableDataset, whose batches cannot be made "
                "again by their number. Use a Dataset with __getitem__, or give Training a paceline.Loader "
                "itself: it streams files, and a paceline.Source of your own."
            )
        self._loader, self._seed, self._is_training = loader, seed, is_training
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._samplers: list[Any] = [
            each for each in (self._sampler, getattr(self._sampler, "sampler", None)) if each is not None
        ]
        if any(getattr(each, "num_replicas", 1) > 1 for each in self._samplers):
            raise InputError(
                "Paceline divides the batches among the workers itself; remove the DistributedSampler"
            )
        self._order = lru_cache(2)(self._sample)
        self.epoch, self._next = 0, 0
        self._step, self._batches_per_step = (0, 0), 1
        """The epoch and the first batch of the current step."""
        self._loaded: Iterator[Any] = iter(())
        self._expected: Iterator[tuple[int, int]] = iter(())
        self._given: dict[int, Any] = {}
        self._is_repeated = False
        """Whether the script goes through a step more than once, so that copies are worth keeping."""

    def total_steps(self, batches_per_step: int, epochs: int) -> int | None:
        return epochs * math.ceil(len(self._order(0)) / batches_per_step)

    def identify(self) -> str:
        if digest_of(self._order(0)[:100]) != digest_of(self._sample(0)[:100]):
            raise InputError(f"the sampler gives another order under the same seed. {_GLOBAL_GENERATORS}")
        twice_by_one_worker = [(0, 0)] * (max(self._loader.num_workers, 1) + 1)
        if len(digests := set(map(digest_of, self._load(twice_by_one_worker)))) > 1:
            raise InputError(
                f"the dataset or collate_fn gives another batch under the same seed. {_GLOBAL_GENERATORS}"
            )
        return f"{len(self._order(0))} batches, the first {digests.pop()}"

    def next_step(self, batches_per_step: int) -> StepData:
        epoch, left = self.epoch, len(self._order(self.epoch)) - self._next
        self._step, self._batches_per_step, self._given = (epoch, self._next), batches_per_step, {}
        self.epoch, self._next = (
            (epoch, self._next + batches_per_step) if left > batches_per_step else (epoch + 1, 0)
        )
        return StepData(epoch, min(left, batches_per_step), left <= batches_per_step)

    def get(self, index: int, workers: int) -> tuple[Any, int]:
        epoch, number = self._step[0], self._step[1] + index
        self._is_repeated |= index in self._given
        if (batch := self._given.get(index)) is None:
            if next(self._expected, None) != (epoch, number):
                self.close()
                self._loaded = self._load(self._places(epoch, number, workers))
                self._expected = islice(self._places(epoch, number, workers), 1, None)
            batch = next(self._loaded)
        self._given[index] = copy.deepcopy(batch) if self._is_repeated else None  # The script may change it.
        return batch, self._rows_of(batch, index)

    def get_again(self, index: int) -> tuple[Any, int]:
        (batch,) = self._load([(self._step[0], self._step[1] + index)], most_workers=1)
        return batch, self._rows_of(batch, index)

    def records(self, index: int) -> list[Json]:
        indices = self._order(self._step[0])[self._step[1] + index]
        dataset: Any = self._loader.dataset
        each_index = indices if self._loader.batch_sampler is not None else [indices]
        return [
            {"index": each if isinstance(each, int) else str(each), "text": str(dataset[each])}
            for each in each_index
        ]

    def state_dict(self) -> Json:
        return {"epoch": self.epoch, "batch": self._next}

    def load_state_dict(self, state: Json) -> None:
        self.epoch, self._next = state["epoch"], state["batch"]

    def close(self) -> None:
        self._loaded = self._expected = iter(())

    def _rows_of(self, batch: Any, index: int) -> int:
        if self._loader.batch_sampler is not None:
            return len(self._order(self._step[0])[self._step[1] + index])
        return next((len(each) for each in leaves_of(batch) if getattr(each, "ndim", 0)), 1)

    def _sample(self, epoch: int) -> list[Any]:
        seed_everything(seed := batch_seed(self._seed, "order", epoch))
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        most = None if hasattr(self._samplers[-1], "__len__") else _ENDLESS * len(self._loader.dataset)  # type: ignore[arg-type]
        own = ((each, *entry) for each in self._samplers for entry in getattr(each, "__dict__", {}).items())
        lists = [
            (each, name, value) for each, name, value in own if type(value) is list and name != "data_source"
        ]
        for sampler, name, value in lists:  # One that shuffles these in place would depend on earlier epochs.
            setattr(sampler, name, _copied(value))
        order = [copy.copy(each) for each in islice(self._sampler, most)]
        for sampler, name, value in lists:
            setattr(sampler, name, value)
        if len(order) == most:
            raise InputError(
                "the sampler never ends. Let it give one epoch, and set the length in training.steps."
            )
        if not order:
            raise InputError("the DataLoader gives no batch; check its dataset, batch_size and drop_last")
        return order

    def _places(self, first_epoch: int, first: int, workers: int) -> Iterator[tuple[int, int]]:
        """The epochs and numbers of this worker's batches, from this one on."""
        size = self._batches_per_step
        rank = first % size % workers
        for epoch in (
            count(first_epoch) if self._is_training and self._loader.persistent_workers else [first_epoch]
        ):
            numbers = range(first if epoch == first_epoch else 0, len(self._order(epoch)))
            yield from ((epoch, number) for number in numbers if number % size % workers == rank)

    def _load(
        self, places: Iterator[tuple[int, int]] | list[tuple[int, int]], most_workers: int = sys.maxsize
    ) -> Iterator[Any]:
        loader, batches, kind = (
            self._loader,
            _SeededBatches(self._loader),
            "data" if self._is_training else "held out",
        )
        requests = (
            _BatchIndices(
                epoch, batch_seed(self._seed, f"{kind} {epoch}", number), self._order(epoch)[number]
            )
            for epoch, number in places
        )
        names = ("pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
        return iter(
            DataLoader(
                batches,
                batch_size=None,
                num_workers=min(loader.num_workers, most_workers),
                sampler=requests,
                collate_fn=_as_it_is,
                worker_init_fn=batches.start_worker,
                **{name: getattr(loader, name) for name in names},
            )
        )
