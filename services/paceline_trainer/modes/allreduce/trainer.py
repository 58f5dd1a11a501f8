"""The trainer of `allreduce` mode, whose rank holds the weights. To the coordinator it is also a shard."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from paceline.checkpoint.saver import Saver, Snapshot, wanted_by
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.collective.group import Group
from paceline.collective.network_interface import choose_interface
from paceline.collective.redis_store import BusStore
from paceline.config.job import TrainerJob
from paceline.model.replica import Parts
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.tables.dense.layout import Layout
from paceline.tables.dense.tensor_state import is_frozen, is_moving
from paceline.wire.array import Array
from paceline.wire.message import Message
from paceline.wire.messages.group import Join, Mustered
from paceline.wire.messages.parameters import Push
from paceline.wire.messages.shards import Applied, Apply, AskFolded, Folded, Order, Save
from paceline.wire.messages.training import Deal, Export, JobPlan
from paceline_trainer.modes.allreduce.rank import Rank
from paceline_trainer.modes.allreduce.replicated import ReplicatedRank
from paceline_trainer.modes.allreduce.sharded import ShardedRank
from paceline_trainer.modes.base import TaskResult, Trainer
from paceline_trainer.recipe_thread import RecipeThread
from paceline_trainer.shard_client import ShardClient, WeightsCopy
from paceline_trainer.sparse_reads import SparseReads

log = logging.getLogger(__name__)


class AllReduceTrainer(Trainer):
    def __init__(self, service: Service, job: TrainerJob, thread: RecipeThread) -> None:
        super().__init__(service, job, thread)
        self._group: Group | None = None
        self._built: Rank | None = None
        self._generation: int | None = None
        """While it is in a group."""
        self._folded: Folded | None = None
        self._saver = Saver(service.member, self._snapshot, self._report)
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._applied = asyncio.Event()

    async def leave_group(self) -> Mustered:
        """Leave the group. The answer waits for any step that is being applied."""
        self._leave_group()
        return await self._thread.run(self._built.held) if self._built else Mustered()

    def can_join(self, order: Join) -> bool:
        return bool(self._built and self._built.can_join(order, self._service.member))

    async def join(self, order: Join) -> None:
        self._leave_group()
        choose_interface(self._service.options)
        self._order, self._number, self._folded = order, order.plan.ranks.index(self._service.member), None
        store = BusStore(self._service.bus, order.plan.generation)
        self._group = Group(store, self._number, len(order.plan.ranks))
        await self._thread.run(self._join, order, self._group)
        if order.plan.train.shards_the_model:  # Its ranks make that check together.
            self._has_checked_micro_batches = False
        self._generation = order.plan.generation
        is_copy = self._service.member in order.receivers
        source = "a checkpoint" if order.stored else "a peer" if is_copy else "its own state"
        log.info(
            "rank %d of %d, at step %d, from %s",
            self._number,
            len(order.plan.ranks),
            order.position.step,
            source,
        )

    def _join(self, order: Join, group: Group) -> None:
        kind = ShardedRank if order.plan.train.shards_the_model else ReplicatedRank
        self._rank = self._built = self._built or kind(self._replica, order.plan)
        self._rank.join(order, group)

    def on_message(self, order: Order) -> None:
        self._orders.put_nowait(order)

    async def follow_orders(self) -> None:
        """For ever. It stands apart from the inbox, since an order may wait behind a stuck collective."""
        while order := await self._orders.get():
            if order.generation == self._generation and (report := await self._carry_out(order)):
                await self._report(report)

    def close(self) -> None:
        super().close()
        self._leave_group()

    def _leave_group(self) -> None:
        self._generation = None
        if self._group:
            self._group.close()

    async def _carry_out(self, order: Order) -> Message | None:
        match order:
            case AskFolded():
                return self._folded
            case Save():
                return await self._saver.save(order)
            case Apply(position=position):
                if self._folded and position.step == self._folded.step:
                    with span("apply", position.step):
                        await self._thread.run(self._rank.apply, order)
                    self._folded = None
                    self._applied.set()
                if position.step == self._rank.position.step:
                    place = {"step": position.step, "batches": position.batches}
                    return Applied(shard=self._service.member, generation=order.generation, **place)
        return None

    async def _train(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        task, generation = deal.task, deal.plan.generation
        while self._rank.position.step < task.step:  # A deal may come together with the last step's `Apply`.
            self._applied.clear()
            await self._applied.wait()
        reduced = await self._run(shards, task.step, self._rank.train, task, batches)
        squares = Array.from_numpy(reduced.squares)
        self._folded = Folded(
            shard=self._service.member, generation=generation, step=task.step + 1, squares=squares
        )
        await self._report(self._folded)
        for place, among, weight, rows in reduced.pushes if deal.plan.shards else ():
            push = Push(generation=generation, step=task.step, index=place, count=among, weight=weight)
            with span("push", task.step + 1):
                await shards.push(push, rows)
        return TaskResult(reduced.figures)

    def _run_without_gradients(self, work: Callable[[], None]) -> None:
        self._rank.run_without_gradients(work)

    async def _audit(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        return await self._run(shards, deal.task.step, self._rank.audit, deal.task, batches)

    async def _validate(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        return await self._run(shards, deal.task.step, self._rank.validate, deal.task, batches)

    async def _export(self, order: Export) -> dict[str, bytes]:
        """From the checkpoint, into a whole model on the CPU."""
        assert order.stored
        thread, reader = (
            await RecipeThread.build(self._job, order.plan.train.shards_the_model),
            CheckpointReader(order.stored),
        )
        await thread.run(lambda: thread.replica.tensor_state().restore(reader))
        thread.replica.recipe._step = order.step
        async with self._connected(order.plan, order.step) as shards:
            reads = SparseReads(partial(shards.pull_rows, order.step))
            return await reads.serve(thread.run(thread.replica.export, reads.read))

    async def _connect(self, plan: JobPlan, step: int) -> ShardClient:
        self._shards = ShardClient(plan, Layout(0, ()), WeightsCopy(memoryview(b"")))
        await self._shards.connect(self._service, step)
        return self._shards

    async def _snapshot(self, order: Save) -> Snapshot | None:
        if (step := order.step) != self._rank.position.step:
            return None
        with span("snapshot", step):
            moving = await asyncio.to_thread(
                Snapshot.of, f"rank-{self._number}.bin", wanted_by(order, self._rank.state(is_moving))
            )
        return moving._replace(frozen=self._rank.state(is_frozen))

    async def _report(self, report: Message) -> None:
        await self._service.bus.send(self._order.coordinator, report)
