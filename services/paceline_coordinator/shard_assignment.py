"""Gives a generation its shards: those that survive, or else new ones at the last checkpoint."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from paceline.base.errors import JobError
from paceline.base.tasks import together
from paceline.base.values import Json
from paceline.bus.membership import MemberGone
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.checkpoint.store import CheckpointId
from paceline.config.resolve import check_length
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Applied, Damaged, Fence, Load, Position, ShardSlot, ShardState
from paceline.wire.messages.training import Initialize, Initialized, JobPlan
from paceline_coordinator.context import Context, PinnedRun
from paceline_coordinator.protocol.actions import Regroup
from paceline_coordinator.protocol.recovery import furthest, is_short, missed_applies, survivors
from paceline_coordinator.warm_start import warm_start_from

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seated:
    plan: JobPlan
    position: Position
    committed: int
    """The last step that needs no checkpoint; -1 if even step 0 does."""


class Seating:
    def __init__(self, context: Context, run: PinnedRun, generation: int, bus_id: str) -> None:
        self.plan: JobPlan | None = None
        """Once its holders are chosen."""
        self._context = context
        self._run = run
        self._generation = generation
        self._seat = ShardSlot(run=run.digest, bus=bus_id, loaded_in=generation)
        self._was_running = any(0 < beat.generation < generation for beat in context.membership.known())
        self._states: dict[str, ShardState] = {}

    async def seat(self) -> Seated:
        context = self._context
        checkpoints = await context.on_disk(context.folder.checkpoints.committed)
        sound = [checkpoint for checkpoint in checkpoints if checkpoint not in context.damaged]
        committed = await context.on_disk(context.folder.checkpoints.last_sound_step)
        began, said = time.monotonic(), time.monotonic() - 7
        while True:
            states = await self._fence()
            if shards := self._survivors(states, committed):
                is_unsaved = committed < furthest(shards).position.step
                if is_unsaved or not context.must_reseat([state.shard for state in shards]):
                    return await self._adopt(shards, committed)
            await context.dismiss_leaving(self._generation)
            staying = [state for state in states if state.shard in context.membership.working("params")]
            if len(staying) >= self._shards_wanted:
                if checkpoints and not sound:
                    raise JobError(f"every checkpoint in {context.folder.location} is damaged")
                await context.on_disk(context.folder.check_can_go_on)
                return await self._load_from(staying[: self._shards_wanted], sound)
            context.check_patience(began, "a shard", self._run.job)
            if time.monotonic() - said >= 10:
                said = time.monotonic()
                log.info(
                    "waiting for the params service: %d of %d ready", len(staying), context.shards_wanted
                )
            await context.membership.changed(1)

    @property
    def _shards_wanted(self) -> int:
        return self._context.shards_wanted

    def _survivors(self, states: list[ShardState], committed: int) -> list[ShardState] | None:
        return survivors(states, self._seat.run, self._seat.bus, committed)

    async def _plan(self, shards: list[ShardState]) -> JobPlan:
        self._context.shards = [state.shard for state in shards]
        return self._run.plan(self._generation, [state.endpoint for state in shards])

    async def _initialize(self, plan: JobPlan) -> None:
        await self._context.ask_a_trainer(Initialize(plan=plan), Initialized)

    async def _fence(self) -> list[ShardState]:
        """What each live shard holds. From its answer on, no earlier coordinator can change that."""
        order = Fence(generation=self._generation, coordinator=self._context.service.member)

        async def fence(member: str) -> None:
            with suppress(MemberGone):
                self._states[member] = await self._context.ask(member, order, ShardState)

        ready = [beat.member for beat in self._context.membership.live("params") if beat.ready]
        await together(*(fence(member) for member in ready if member not in self._states))
        return [
            self._states[each]
            for each in ready
            if each in self._states and self._context.membership.is_live(each)
        ]

    async def _adopt(self, shards: list[ShardState], committed: int) -> Seated:
        self.plan = await self._plan(shards)
        missed = missed_applies(shards, self._generation)
        await together(*(self._context.ask(shard, order, Applied) for shard, order in missed))
        position = furthest(shards).position
        log.info(
            "going on from step %d, which the shards still hold",
            position.step,
            extra={"mark": "resume", "step": position.step},
        )
        return Seated(self.plan, position, committed)

    async def _load_from(self, shards: list[ShardState], sound: list[CheckpointId]) -> Seated:
        """A step that the end of the data cut short is made again in full, if there is more data now."""
        store = self._context.folder.checkpoints
        is_redone = await self._context.on_disk(self._was_cut_short, sound[0]) if sound else False
        if not is_redone:
            return await self._load(shards, sound[0] if sound else None)
        short, earlier = sound[0], [each for each in sound if each.step < sound[0].step]
        if not earlier and short.step > 1:
            log.warning(
                "step %d had fewer batches, and no checkpoint before it is left. So the run goes on from it, "
                "and differs from one that was this long from the start.",
                short.step,
            )
            return await self._load(shards, short)
        log.info("step %d had fewer batches, as the data ended there; it is made again", short.step)
        seated = await self._load(shards, earlier[0] if earlier else None)
        for checkpoint in set(sound) - set(earlier) if earlier else ():
            await self._context.on_disk(store.discard, checkpoint)
        return seated

    def _was_cut_short(self, checkpoint: CheckpointId) -> bool:
        with suppress(DamagedCheckpoint):  # Loading it says so.
            position = self._context.folder.checkpoints.open(checkpoint)[0].position
            train = self._run.job.train
            return is_short(position, train) and position.epoch + 1 < (train.epochs or math.inf)
        return False

    async def _load(self, shards: list[ShardState], checkpoint: CheckpointId | None) -> Seated:
        context, init_from = self._context, self._run.job.train.init_from
        self.plan = plan = await self._plan(shards)
        if checkpoint:
            return Seated(plan, await self._restore(plan, checkpoint), checkpoint.step)
        if init_from:
            await self._fill(plan, Position(), await context.on_disk(warm_start_from, init_from, self._run))
            return Seated(plan, Position(), committed=-1)
        if self._generation > 1:
            log.info("starting from step 0, as there is no checkpoint yet", extra=self._mark(0))
        await self._fill(plan, Position(), None)
        await self._initialize(plan)
        # A rank that is stuck may still draw random numbers, so the first values cannot be built twice.
        return Seated(plan, Position(), committed=-1 if plan.ranks else 0)

    async def _restore(self, plan: JobPlan, checkpoint: CheckpointId) -> Position:
        context, store = self._context, self._context.folder.checkpoints
        try:
            manifest, stored = await context.on_disk(store.open, checkpoint)
            check_length(self._run.job.train, manifest.position.step, manifest.position.epoch)
            await self._fill(plan, manifest.position, stored)
        except DamagedCheckpoint as damage:
            context.damaged.add(checkpoint)
            await context.on_disk(store.mark_damaged, checkpoint, str(damage))
            raise Regroup(f"the checkpoint of step {checkpoint.step} is damaged: {damage}") from None
        await context.on_disk(store.unmark, checkpoint)
        log.info(
            "resuming from the checkpoint of step %d", checkpoint.step, extra=self._mark(checkpoint.step)
        )
        return manifest.position

    def _mark(self, step: int) -> Json:
        """A job whose members have known an earlier generation is going back, and not starting again."""
        loses_nothing = (position := self._context.position) and position.step == step
        return {"mark": "rollback" if self._was_running and not loses_nothing else "resume", "step": step}

    async def _fill(self, plan: JobPlan, position: Position, stored: Stored | None) -> None:
        async def load(index: int, member: str) -> None:
            order = Load(
                generation=self._generation,
                seat=self._seat.model_copy(update={"index": index, "count": len(plan.shards)}),
                tensors=() if plan.ranks else self._run.tensors,
                tables=self._run.tables,
                optimizer=self._run.stepper,
                mode=plan.train.mode,
                position=position,
                stored=stored,
            )
            if isinstance(state := await self._context.ask(member, order, ShardState), Damaged):
                raise DamagedCheckpoint(state.cause)

        await together(*(load(index, shard.member) for index, shard in enumerate(plan.shards)))
