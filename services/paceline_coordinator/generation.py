"""One generation, from its claim to its end."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from typing import NoReturn

from paceline.base.errors import InputError
from paceline.base.tasks import first
from paceline.bus.membership import MemberGone
from paceline.checkpoint.folder_lease import RENEW_SECONDS
from paceline.checkpoint.run_folder import SUMMARY, Generation, Summary
from paceline.config.job import Job
from paceline.wire.messages.members import Ending
from paceline.wire.messages.shards import Position
from paceline.wire.messages.training import JobPlan
from paceline_coordinator.context import Context, PinnedRun
from paceline_coordinator.export import export
from paceline_coordinator.group_seating import GroupSeating
from paceline_coordinator.pinning import pin
from paceline_coordinator.protocol.actions import GroupBroken, Regroup
from paceline_coordinator.shard_assignment import Seated, Seating
from paceline_coordinator.training_loop import TrainingLoop, open_metrics

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_REPLACE_SECONDS = 3.0
"""How long a shard may be silent while a spare could take its place."""
_ABSENT_SECONDS = 5.0
"""How long a rank may be silent before the group goes on without it."""
_HALT_SECONDS = 5.0
"""How long a halt waits for surviving shards to be found, so that their steps can be saved."""


class Term:
    def __init__(self, context: Context, job: Job) -> None:
        self.generation = 0
        self._context = context
        self._job = job
        self._seating: Seating | None = None
        self._training: TrainingLoop | None = None
        self._silent_since: dict[str, float] = {}

    async def serve(self) -> Summary:
        """Until the job is finished or halted. Raises Regroup if another generation must take over."""
        bus = self._context.service.bus
        bus_id = await bus.identity()
        claim = Generation.of_this_process(
            folder=self._context.folder.location, job_id=bus.job_id, redis=bus.connection.address, bus=bus_id
        )
        self.generation = await self._claim(claim)
        try:
            return await first(self._work(bus_id), self._watch(bus_id), self._renew(claim))
        except MemberGone as gone:
            raise Regroup(str(gone)) from None
        except GroupBroken as reason:
            self._context.count_break(self.summary("stopped").steps, str(reason))
            raise

    async def is_newest(self) -> bool:
        return await self._context.on_disk(self._context.folder.generations.newest) <= self.generation

    def summary(self, state: Ending, position: Position | None = None) -> Summary:
        position = position or (
            self._training.steps.position if self._training else self._context.position or Position()
        )
        results = self._training.steps.results if self._training else {}
        return Summary(
            state=state,
            steps=position.step,
            batches=position.batches,
            skipped_records=position.skipped_records,
            loss=position.loss,
            validation=results.get("validation"),
            test=results.get("test"),
            seconds=round(position.seconds, 3),
            data=position.data_report,
        )

    async def _claim(self, claim: Generation) -> int:
        context, folder = self._context, self._context.folder
        while True:
            newest = await context.on_disk(folder.generations.newest)
            # Coordinators that share no lease would take generations from each other for ever.
            if (other := await context.on_disk(folder.live_generation)) and not other.shares_lease_with(
                claim
            ):
                raise InputError(
                    f"{folder.location} is in use by job {other.job_id!r} on Redis at {other.redis}"
                )
            generation = 1 + max([newest, *(beat.generation for beat in context.membership.known())])
            if await context.on_disk(folder.generations.claim, generation, claim):
                context.service.admit(generation)
                return generation

    async def _renew(self, claim: Generation) -> NoReturn:
        folder = self._context.folder
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(OSError):
                name = folder.generations.file(self.generation)
                await asyncio.to_thread(folder.files.write, name, claim.renew().dump(), durable=False)

    async def _work(self, bus_id: str) -> Summary:
        context = self._context
        prepared = await first(self._prepare(bus_id), self._halted())
        if prepared is None:
            return self.summary("stopped", await context.on_disk(self._saved_position))
        run, seated = prepared
        if not await self.is_newest():
            raise Regroup("a later generation has been claimed")
        await context.on_disk(context.folder.files.remove, SUMMARY)
        await context.on_disk(context.folder.files.reserve, SUMMARY)
        with closing(await open_metrics(context, run, seated.position.step)) as metrics:
            self._training = training = TrainingLoop(context, run, seated, metrics)
            await training.run()
            await context.on_disk(metrics.publish)
        if training.steps.is_finished and not context.service.leaving.is_set():
            if training.steps.position.step == run.train.steps != run.job.train.steps:
                log.info(
                    "the run ends here, since its learning rate has decayed to 0 (optimizer.decay_steps)"
                )
            sha256 = await export(context, seated.plan, training.steps.position.step)
            return self.summary("succeeded").model_copy(update={"weights_sha256": sha256})
        leaving = await context.dismiss_leaving(self.generation)
        if context.halting.is_set():
            return self.summary("stopped")
        raise Regroup(f"{', '.join(leaving)} is leaving" if leaving else "the job is changing its size")

    async def _prepare(self, bus_id: str) -> tuple[PinnedRun, Seated] | None:
        run = self._context.run = await pin(self._context, self._job)
        kind = GroupSeating if run.job.train.mode == "allreduce" else Seating
        self._seating = kind(self._context, run, self.generation, bus_id)
        return run, await self._seating.seat()

    async def _halted(self) -> None:
        await self._context.halting.wait()
        if any(beat.generation for beat in self._context.membership.live("params")):
            await asyncio.sleep(_HALT_SECONDS)

    def _saved_position(self) -> Position:
        store = self._context.folder.checkpoints
        sound = [each for each in store.committed() if each not in self._context.damaged]
        return store.open(sound[0])[0].position if sound else Position()

    async def _watch(self, bus_id: str) -> NoReturn:
        membership = self._context.membership
        while await self._context.service.bus.identity() == bus_id:
            if any(beat.generation > self.generation for beat in membership.known()):
                raise Regroup("a later generation has been claimed")
            if self._seating and self._seating.plan:
                self._check_holders(self._seating.plan)
                if self._training:  # A former holder's leaving may be heard after the last seating.
                    await self._context.dismiss_leaving(self.generation, self._seating.plan.holders)
            await membership.changed(_WATCH_SECONDS)
        raise Regroup("Redis has lost its state")

    def _check_holders(self, plan: JobPlan) -> None:
        membership, holders = self._context.membership, plan.holders
        has_spare = any(member not in holders for member in membership.working("params"))
        for holder in holders:
            if left := membership.departure(holder):
                raise Regroup(f"{holder} {left.crash or 'has left'}")
            if holder in plan.ranks:
                if membership.silence(holder) > _ABSENT_SECONDS:
                    self._context.ranks_expected = max(len(plan.ranks) - 1, 1)
                    raise Regroup(f"{holder} is silent")
            elif has_spare and membership.silence(holder) > _REPLACE_SECONDS:
                raise Regroup(f"{holder} is silent, and a spare is ready")
            elif not membership.is_live(holder):
                self._context.check_patience(
                    self._silent_since.setdefault(holder, time.monotonic()), holder, self._job
                )
            else:
                self._silent_since.pop(holder, None)
