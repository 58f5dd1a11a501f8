"""The one thread on which a shard's state changes, so that the event loop stays free."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from paceline.channel.memory import Segment
from paceline.checkpoint.saver import Snapshot
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.config.machine import cores
from paceline.service.spans import span
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.dense.optimizers import check_optimizer
from paceline.tables.dense.table import DenseTable
from paceline.tables.sparse.rule import Rules
from paceline.wire.message import Message
from paceline.wire.messages.shards import Endpoint, Load
from paceline_params.job.shard import Shard
from paceline_params.job.sparse import SparseTables
from paceline_params.profiler import Profiler

T = TypeVar("T")

_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 8
"""Beyond this, memory is the limit."""


class ShardThread:
    def __init__(self, endpoint: Endpoint, rules: Rules) -> None:
        self.rules = rules
        self.shard = Shard(endpoint)
        self.weights: Segment | None = None
        self.profiler = Profiler()
        self._thread = ThreadPoolExecutor(1, "shard", initializer=torch.set_num_threads, initargs=(1,))

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def timed(self, function: Callable[..., T], message: Message, *arguments: Any) -> T:
        """As `run`, for work that a profile should show."""
        return await self.run(self.profiler.timed, function, message, *arguments)

    async def warm_up(self) -> None:
        """torch's first optimizer takes seconds of imports, which a spare should have behind it."""
        await self.run(check_optimizer, "adamw", [{}])

    async def snapshot(self, step: int) -> Snapshot | None:
        table, seat, sparse = self.shard.table, self.shard.seat, self.shard.sparse
        if not (table and seat and self.shard.position.step == step):
            return None
        with span("snapshot", step):
            name = f"shard-{seat.index}.bin"
            return await self.run(Snapshot.of, name, table.state(), sparse.state(), sparse.bytes)

    def load(self, order: Load) -> None:
        """The weights get new memory each time, since trainers may still be reading the old."""
        self.shard.unseat()
        self.weights = None
        check_optimizer(order.optimizer, (each.optimizer for each in order.tensors if each.role == "trained"))
        part = cut(lay_out(order.tensors), order.seat.count)[order.seat.index]
        weights = Segment(part.size)
        threads = min(cores() // order.seat.count, part.moving_size // _BYTES_PER_THREAD, _MOST_THREADS)
        table = DenseTable(part, order.optimizer, weights.memory, max(threads, 1))
        if order.stored:
            table.restore(CheckpointReader(order.stored))
        sparse = SparseTables.load(order, self.rules)
        self.weights = weights
        self.shard.take_seat(order, table, sparse)
