"""Writes one process's file of a checkpoint in the background, from a copy of its state."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from paceline.checkpoint.available_memory import free_memory
from paceline.checkpoint.shard_file import Values, write_shard_file
from paceline.wire.messages.model import AVERAGE, VALUE, ShardFile
from paceline.wire.messages.shards import Report, Save, Saved, Snapped

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    name: str
    state: Iterable[Values]
    is_copy: bool
    frozen: Iterable[Values] = ()
    """They never change, so they need no copy, and are looked at only if they are to be written."""

    @classmethod
    def of(
        cls, name: str, views: Iterable[Values], copies: Iterable[Values] = (), copy_bytes: int = 0
    ) -> Self:
        """`copies` are made as they are taken, and come to about `copy_bytes`."""
        views = list(views)
        if 2 * (sum(len(values.data) for values in views) + copy_bytes) > free_memory():
            return cls(name, chain(views, copies), is_copy=False)
        return cls(name, [*(each._replace(data=np.array(each.data).data) for each in views), *copies], True)


def wanted_by(order: Save, state: Iterable[Values]) -> Iterator[Values]:
    """A delta has none of the optimizer's state."""
    return (each for each in state if order.since is None or each.slot in (VALUE, AVERAGE))


class Saver:
    def __init__(
        self,
        member: str,
        snapshot: Callable[[Save], Awaitable[Snapshot | None]],
        report: Callable[[Report], Awaitable[None]],
    ) -> None:
        """`snapshot` gives None unless the state is that of the order's step."""
        self._member = member
        self._snapshot = snapshot
        self._report = report
        self._order: Save | None = None
        self._progress: Snapped | Saved | None = None
        self._writes: set[asyncio.Task[None]] = set()

    def has_begun(self, step: int) -> bool:
        return self._order is not None and self._order.step == step and self._order.since is None

    async def save(self, order: Save) -> Snapped | Saved | None:
        """Start the write, or say how far it has come. Returns once the next step may be applied."""
        if order == self._order:
            return self._progress
        if not (snapshot := await self._snapshot(order)):
            return None
        self._order = order
        self._progress = Snapped(
            shard=self._member, generation=order.generation, step=order.step, since=order.since
        )
        write = asyncio.create_task(self._write(order, snapshot))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)
        if not snapshot.is_copy:
            log.warning("there is no memory for a snapshot, so training pauses for the checkpoint")
            await write
        return self._progress

    async def _write(self, order: Save, snapshot: Snapshot) -> None:
        file = frozen = problem = None
        try:
            frozen = await asyncio.to_thread(_write_frozen, order, snapshot)
            file = await asyncio.to_thread(write_shard_file, order.folder, snapshot.name, snapshot.state)
        except Exception as error:
            problem = f"{order.folder}/{snapshot.name}: {error}"
            log.error("cannot write %s", problem)
        if order == self._order:
            self._progress = Saved(
                shard=self._member,
                generation=order.generation,
                step=order.step,
                file=file,
                frozen_file=frozen,
                since=order.since,
                problem=problem,
            )
            await self._report(self._progress)


def _write_frozen(order: Save, snapshot: Snapshot) -> ShardFile | None:
    values = iter(snapshot.frozen)
    if not (order.frozen_folder and (first := next(values, None))):
        return None
    name = f"gen-{order.generation}-step-{order.step}-{snapshot.name}"
    return write_shard_file(order.frozen_folder, name, chain([first], values)).model_copy(
        update={"is_frozen": True}
    )
