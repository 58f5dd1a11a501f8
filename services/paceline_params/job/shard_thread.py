"""The one thread on which a job's shard changes, so that the event loop stays free. It also loads it."""

import torch

from paceline.channel.memory import Segment
from paceline.checkpoint.saver import Snapshot
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.config.machine import cores
from paceline.service.spans import span
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.dense.optimizers import check_optimizer
from paceline.tables.dense.table import DenseTable
from paceline.tables.dense.tensor_state import is_frozen, is_moving
from paceline.tables.sparse.export_file import read_table_file
from paceline.tables.sparse.update_rule import Rules
from paceline.wire.messages.shards import Endpoint, Load
from paceline_params.job.shard import Shard
from paceline_params.job.sparse import SparseTables
from paceline_params.profiler import ProfiledThread

_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 8
"""More threads would only wait for memory."""


class ShardThread(ProfiledThread):
    def __init__(self, endpoint: Endpoint, rules: Rules) -> None:
        super().__init__("shard", lambda: torch.set_num_threads(1))
        self.shard = Shard(endpoint)
        self.weights: Segment | None = None
        self._rules = rules

    async def warm_up(self) -> None:
        """torch's first optimizer takes seconds of imports, which a spare should do before it is needed."""
        await self.run(check_optimizer, "adamw", [{}])

    async def snapshot(self, step: int) -> Snapshot | None:
        table, slot, sparse = self.shard.table, self.shard.slot, self.shard.sparse
        if not (table and slot and self.shard.position.step == step):
            return None
        with span("snapshot", step):
            name = f"shard-{slot.index}.bin"
            moving = await self.run(Snapshot.of, name, table.state(is_moving), sparse.state(), sparse.bytes)
        return moving._replace(frozen=table.state(is_frozen))

    def load(self, order: Load) -> None:
        """The weights get new memory each time, since trainers may still be reading the old."""
        self.shard.unload()
        self.weights = None
        check_optimizer(order.optimizer, (each.optimizer for each in order.tensors if each.role == "trained"))
        part = cut(lay_out(order.tensors), order.seat.count)[order.seat.index]
        weights = Segment(part.size)
        threads = min(cores() // order.seat.count, part.moving_size // _BYTES_PER_THREAD, _MOST_THREADS)
        table = DenseTable(part, order.optimizer, weights.memory, max(threads, 1), averages=order.averages)
        sparse = SparseTables()
        if order.stored:
            table.restore(CheckpointReader(order.stored))
        for spec in order.tables:
            from paceline_params.sparse_part import SparsePart

            sparse.by_name[spec.name] = SparsePart(spec.name, spec.config, order.seat, self._rules)
            if order.stored and spec.name in order.stored.accessors:
                sparse.by_name[spec.name].load("checkpoint", [order.stored])
            elif order.stored and spec.name in order.stored.table_files:
                sparse.by_name[spec.name].assign_own(*read_table_file(order.stored.table_files[spec.name]))
        self.weights = weights
        self.shard.load(order, table, sparse)
