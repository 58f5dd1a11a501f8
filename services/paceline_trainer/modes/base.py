"""What a trainer does in every mode: one order at a time, against the shards of that order's plan."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from paceline.config.job import TrainerJob
from paceline.data.feed.fetch import Fetcher
from paceline.model.replica import Parts
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.wire.messages.admission import Admit, Arithmetic
from paceline.wire.messages.parameters import PIECE_BYTES
from paceline.wire.messages.training import Deal, Export, Exported, Figures, JobPlan, Sample, Task
from paceline_trainer.admission_batch import known_bits
from paceline_trainer.micro_batch_check import check_rows_are_independent
from paceline_trainer.recipe_thread import RecipeThread
from paceline_trainer.shard_client import ShardClient
from paceline_trainer.sparse_reads import SparseReads

log = logging.getLogger(__name__)
T = TypeVar("T")


class TaskResult(NamedTuple):
    """See `Done`."""

    figures: tuple[Figures, ...] = ()
    sample: Sample | None = None
    version: int = 0
    gradient_norm: float = 0.0


class Trainer(ABC):
    def __init__(self, service: Service, job: TrainerJob, thread: RecipeThread) -> None:
        """The thread's replica is prepared."""
        self.carrier = ""
        self._service, self._job, self._thread, self._replica = service, job, thread, thread.replica
        self._fetcher = Fetcher(service.bus, job.data)
        self._shards: ShardClient | None = None
        self._has_checked_micro_batches = False
        self.admitted: tuple[Admit, Arithmetic] | None = None
        self._exported: tuple[int, dict[str, bytes]] | None = None

    async def compute(self, deal: Deal) -> TaskResult:
        task = deal.task
        with span("fetch", task.step + 1):
            batches = await self._fetcher.fetch_parts(task.batches, deal.plan.train.micro_batch_size)
        if task.kind in ("train", "audit") and (skipped := deal.plan.train.skip_batches):
            batches = [
                [] if number in skipped else parts
                for number, parts in zip(task.numbers, batches, strict=True)
            ]
        if (task.kind, task.step) == ("train", 0) and not self._has_checked_micro_batches:
            await self._check_micro_batches(deal)
        async with self._connected(deal.plan, task.step) as shards:
            if task.kind == "train":
                return await self._train(deal, batches, shards)
            if task.kind == "audit":
                with span("audit", task.step + 1):
                    return await self._with_known_batch(task, await self._audit(deal, batches, shards))
            with span("validate", task.step):
                return await self._validate(deal, batches, shards)

    async def known_bits(self, order: Admit) -> Arithmetic:
        """Before its first task."""
        self.admitted = order, await self._thread.run(known_bits, self._replica, order)
        return self.admitted[1]

    async def _with_known_batch(self, task: Task, result: TaskResult) -> TaskResult:
        if not (task.with_known_batch and self.admitted and result.figures):
            return result
        order, before = self.admitted
        order = order.model_copy(update={"expected": before})
        replica = (
            await self._thread.run(self._replica.with_first_values, order.plan.train)
            if order.batch
            else self._replica
        )
        if (await self._thread.run(known_bits, replica, order)).bits == before.bits:
            return result
        return TaskResult((result.figures[0].model_copy(update={"fingerprint": self._service.member}),))

    async def export(self, order: Export) -> Exported:
        if self._exported is None or self._exported[0] != order.step:
            self._exported = (order.step, await self._export(order))
        files = self._exported[1]
        wanted = list(files.values())[order.file : order.file + 1] or [b""]
        sizes = tuple((name, len(data)) for name, data in files.items())
        return Exported(files=sizes, data=wanted[0][order.offset : order.offset + PIECE_BYTES])

    async def _check_micro_batches(self, deal: Deal) -> None:
        if (size := deal.plan.train.micro_batch_size) and size < self._job.data.batch_size:
            (rows,) = await self._fetcher.fetch_rows(deal.task.batches[:1])
            await self._thread.run(
                self._run_without_gradients, partial(check_rows_are_independent, self._replica, rows, size)
            )
        self._has_checked_micro_batches = True

    def _run_without_gradients(self, work: Callable[[], None]) -> None:
        """Run the model outside any batch."""
        work()

    def close(self) -> None:
        self._disconnect()

    @abstractmethod
    async def _train(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult: ...

    @abstractmethod
    async def _audit(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult: ...

    @abstractmethod
    async def _validate(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        """A validation batch, or a sample."""

    @abstractmethod
    async def _export(self, order: Export) -> dict[str, bytes]: ...

    @abstractmethod
    async def _connect(self, plan: JobPlan, step: int) -> ShardClient:
        """Set `_shards` before anything can fail."""

    async def _run(self, shards: ShardClient, step: int, work: Callable[..., T], *arguments: Any) -> T:
        """On the recipe's thread. The last argument that `work` gets reads the shards' sparse rows."""
        reads = SparseReads(partial(shards.pull_rows, step))
        return await reads.serve(self._thread.run(work, *arguments, reads.read))

    @asynccontextmanager
    async def _connected(self, plan: JobPlan, step: int) -> AsyncIterator[ShardClient]:
        try:
            shards = self._shards
            if shards is None or shards.plan != plan:
                self._disconnect()
                shards = await self._connect(plan, step)
                if shards.carrier != self.carrier:
                    self.carrier = shards.carrier
                    log.info("parameters travel by %s", self.carrier)
            yield shards
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._shards:
            self._shards.close()
        self._shards = None
