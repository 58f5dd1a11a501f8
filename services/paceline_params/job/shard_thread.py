"""The one thread on which a job's shard changes, so that the event loop stays free. It also loads it."""

import asyncio

import torch

from paceline.channel.memory import Segment
from paceline.checkpoint.saver import Snapshot, wanted_by
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.config.machine import cores
from paceline.service.spans import span
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.dense.optimizers import check_optimizer
from paceline.tables.dense.table import DenseTable
from paceline.tables.dense.tensor_state import is_frozen, is_moving
from paceline.tables.sparse.export_file import read_table_file
from paceline.tables.sparse.update_rule import Rules
from paceline.wire.messages.shards import Endpoint, Fill, Load, Save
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

    async def snapshot(self, order: Save) -> Snapshot | None:
        table, slot, sparse, position = (
            self.shard.table,
            self.shard.slot,
            self.shard.sparse,
            self.shard.position,
        )
        if not (table and slot and position.step == order.step):
            return None
        with span("snapshot", order.step):
            dense = wanted_by(order, table.state(is_moving))
            if order.since is None:
                rows, size = sparse.state(), sparse.bytes
            else:
                rows, size = sparse.delta(order.since, position.version), 0
            moving = await self.run(Snapshot.of, f"shard-{slot.index}.bin", dense, rows, size)
        return moving._replace(frozen=table.state(is_frozen))

    def load(self, order: Load) -> None:
        """The weights get new memory each time, since trainers may still be reading the old."""
        self.shard.unload()
        self.weights = None
        self.weights, table, sparse = self._build(order)
        self.shard.load(order, table, sparse)

    async def fill(self, load: Load, order: Fill) -> None:
        """The checkpoint is read beside the shard's work."""
        backlog = self.shard.backlog
        load = load.model_copy(
            update={"position": order.position, "stored": order.stored, "awaits_fill": False}
        )
        weights, table, sparse = await asyncio.to_thread(self._build, load)

        def take_over() -> None:
            if backlog is not None and self.shard.backlog is backlog:
                self.shard.fill(load, table, sparse)
                self.weights = weights

        await self.run(take_over)

    def _build(self, order: Load) -> tuple[Segment, DenseTable, SparseTables]:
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

            own = sparse.by_name[spec.name] = SparsePart(spec.name, spec.config, order.seat, self._rules)
            if order.stored and spec.name in order.stored.accessors:
                own.load([order.stored])
            elif file := (order.stored and order.stored.table_files.get(spec.name)) or (
                not order.position.batches and spec.config.init_from
            ):
                own.assign_own(*read_table_file(file))
            if order.tracks_changes:
                own.deltas.start_from(order.position.version, threshold=None)
        return weights, table, sparse


def warm_up() -> None:
    """torch's first optimizer takes seconds of imports, which a spare should do before it is needed."""
    check_optimizer("adamw", [{}])
