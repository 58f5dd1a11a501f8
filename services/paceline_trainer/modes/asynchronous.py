"""The trainer of `async` mode. While it computes one batch, it pulls the weights for the next.

Those weights lack that batch's own update. So where a pull costs next to nothing, it is made between batches.
"""

import asyncio
import time
from collections.abc import Sequence

from paceline.base.tasks import at_most, together
from paceline.config.job import TrainerJob
from paceline.model.replica import Parts
from paceline.model.sparse_tables import ReadRows
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.wire.messages.training import Deal, JobPlan
from paceline_trainer.gradient_norm import gradient_norm
from paceline_trainer.modes.async_lookahead import Lookahead
from paceline_trainer.modes.base import TaskResult
from paceline_trainer.modes.synchronous import Gradient, SyncTrainer
from paceline_trainer.recipe_thread import RecipeThread
from paceline_trainer.shard_client import ShardClient

_WORTH_WAITING = 0.1
"""The share of a batch's time that fresher weights are worth."""
_POLL_SECONDS = 0.001


class AsyncTrainer(SyncTrainer):
    can_view = False

    def __init__(self, service: Service, job: TrainerJob, thread: RecipeThread) -> None:
        super().__init__(service, job, thread)
        self._ahead: int | None = None
        """The version of the weights that were pulled for the next batch."""
        self._with_own = 0
        """The version that the last push leads to, at least. The next batch is dealt before it is applied."""
        self._lookahead = Lookahead(self._replica.model)
        self._pull_seconds = self._batch_seconds = 0.0

    async def _train(self, deal: Deal, batches: Sequence[Parts], shards: ShardClient) -> TaskResult:
        task, most, computed = deal.task, deal.plan.train.max_staleness, asyncio.Event()
        with span("pull", task.step + 1):
            version, newest = await self._take_weights(shards, most)
            await self._thread.run(self._load, version, max(newest, self._with_own) - version, most)

        def work(read: ReadRows) -> tuple[Gradient, float]:
            with span("compute", task.step + 1):
                gradient = self._gradient(task, batches[0], read)
            return gradient, gradient_norm(self._buffers.gradients(), gradient.rows)

        async def compute() -> TaskResult:
            began = time.monotonic()
            gradient, norm = await self._run(shards, task.step, work)
            self._batch_seconds = time.monotonic() - began
            computed.set()
            await self._push(deal, shards, gradient, index=deal.serial, version=version)
            self._with_own = await shards.version() + 1
            return TaskResult((gradient.figures,), version=version, gradient_norm=norm)

        outcome, _ = await together(compute(), self._pull_ahead(shards, computed))
        assert outcome
        return outcome

    async def _connect(self, plan: JobPlan, step: int) -> ShardClient:
        self._ahead, self._with_own = None, 0
        await self._thread.run(self._lookahead.forget)
        return await super()._connect(plan, step)

    async def _pull(self, shards: ShardClient, step: int) -> bool:
        self._ahead = None
        return await super()._pull(shards, step)

    async def _take_weights(self, shards: ShardClient, max_staleness: int) -> tuple[int, int]:
        """Returns their version, and that of the shards."""
        version, self._ahead, self._loaded = self._ahead, None, None
        if version is not None and (newest := await shards.version()) - version <= max_staleness // 2:
            return version, newest
        deadline = time.monotonic() + _WORTH_WAITING * self._batch_seconds
        while time.monotonic() < deadline and await shards.version() < self._with_own:
            await asyncio.sleep(_POLL_SECONDS)
        version = await self._pull_newest(shards)
        return version, version

    def _load(self, version: int, behind: int, most: int) -> None:
        self._buffers.load(parameters=True)
        self._lookahead.advance(version, behind=behind, most=most)
        self._replica.placement.wait()

    async def _pull_ahead(self, shards: ShardClient, computed: asyncio.Event) -> None:
        """It starts as late as lets it end with the batch, so that the weights are as fresh as can be."""
        if self._pull_seconds < _WORTH_WAITING * self._batch_seconds:
            return
        async with at_most(max(0.9 * self._batch_seconds - 1.5 * self._pull_seconds, 0)):
            await computed.wait()
            return
        self._ahead = await self._pull_newest(shards)

    async def _pull_newest(self, shards: ShardClient) -> int:
        began = time.monotonic()
        version = await shards.pull_newest()
        self._pull_seconds = time.monotonic() - began
        return version
