"""The trainer of `allreduce` mode, for one generation. To the coordinator it is also a shard."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from paceline.checkpoint.saver import Saver, Snapshot
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.collective.process_group import choose_interface
from paceline.collective.redis_store import BusStore
from paceline.config.job import TrainerJob
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.tables.dense.layout import Layout
from paceline.wire.array import Array
from paceline.wire.message import Message
from paceline.wire.messages.group import Join
from paceline.wire.messages.parameters import Push
from paceline.wire.messages.shards import Applied, Apply, AskFolded, Folded, Order, Save
from paceline.wire.messages.training import Deal, Export, JobPlan
from paceline_trainer.modes.allreduce.rank_state import RankState
from paceline_trainer.modes.base import TaskResult, Trainer
from paceline_trainer.recipe_thread import RecipeThread
from paceline_trainer.replica import Parts
from paceline_trainer.shard_client import ShardClient, WeightsCopy

log = logging.getLogger(__name__)


class AllReduceTrainer(Trainer):
    moves_model = False

    def __init__(self, service: Service, job: TrainerJob, thread: RecipeThread) -> None:
        super().__init__(service, job, thread)
        self._store: BusStore | None = None
        self._folded: Folded | None = None
        self._saver = Saver(service.member, self._snapshot, self._report)
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._applied = asyncio.Event()

    async def join(self, order: Join) -> None:
        choose_interface(self._service.options)
        self._order, self._position = order, order.position
        self._rank = order.plan.ranks.index(self._service.member)
        self._store = BusStore(self._service.bus, order.plan.generation)
        self._rank_state = await self._thread.run(RankState, self._replica, order, self._rank, self._store)
        log.info("rank %d of %d, at step %d", self._rank, len(order.plan.ranks), order.position.step)

    def hear(self, order: Order) -> None:
        self._orders.put_nowait(order)

    async def follow_orders(self) -> None:
        """For ever. It stands apart from the inbox, since an order may wait behind a stuck collective."""
        while order := await self._orders.get():
            if order.generation == self._order.plan.generation and (
                report := await self._follow_orders(order)
            ):
                await self._report(report)

    def close(self) -> None:
        super().close()
        if self._store:
            self._store.is_closed = True

    async def _follow_orders(self, order: Order) -> Message | None:
        match order:
            case AskFolded():
                return self._folded
            case Save():
                return await self._saver.save(order)
            case Apply(position=position):
                if self._folded and position.step == self._folded.step:
                    with span("apply", position.step):
                        await self._thread.run(self._rank_state.apply, order)
                    self._position, self._folded = position, None
                    self._applied.set()
                if position.step == self._position.step:
                    place = {"step": position.step, "batches": position.batches}
                    return Applied(shard=self._service.member, generation=order.generation, **place)
        return None

    async def _train(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        task, generation = deal.task, deal.plan.generation
        while self._position.step < task.step:  # A deal may come together with the last step's `Apply`.
            self._applied.clear()
            await self._applied.wait()
        reduced = await self._run(shards, task.step, self._rank_state.train, task, batches)
        squares = Array.from_numpy(reduced.squares)
        self._folded = Folded(
            shard=self._service.member, generation=generation, step=task.step + 1, squares=squares
        )
        await self._report(self._folded)
        if deal.plan.shards and not task.spare:
            weight = sum(batch.weight for batch in reduced.figures)
            push = Push(
                generation=generation, step=task.step, index=task.index, count=task.count, weight=weight
            )
            with span("push", task.step + 1):
                await shards.push(push, reduced.rows)
        return TaskResult(reduced.figures)

    def _run_without_gradients(self, work: Callable[[], None]) -> None:
        self._rank_state.run_without_gradients(work)

    async def _validate(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        return await self._run(shards, deal.task.step, self._rank_state.validate, deal.task, batches)

    async def _export(self, order: Export) -> dict[str, bytes]:
        """From the checkpoint, into a whole model on the CPU."""
        assert order.stored
        thread, reader = await RecipeThread.build(self._job), CheckpointReader(order.stored)
        await thread.run(lambda: thread.replica.tensor_state().restore(reader))
        self._thread = thread
        async with self._connected(order.plan, order.step) as shards:
            return await self._run(shards, order.step, thread.replica.export)

    async def _connect(self, plan: JobPlan, step: int) -> ShardClient:
        self._shards = ShardClient(plan, Layout(0, ()), WeightsCopy(memoryview(b"")))
        await self._shards.connect(self._service, step)
        return self._shards

    async def _snapshot(self, step: int) -> Snapshot | None:
        if step != self._position.step:
            return None
        with span("snapshot", step):
            return await self._thread.run(Snapshot.of, f"rank-{self._rank}.bin", self._rank_state.state())

    async def _report(self, report: Message) -> None:
        await self._service.bus.send(self._order.coordinator, report)
