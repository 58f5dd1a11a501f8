"""The I/O around `Steps`: feeds, messages, metrics and commits."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Sequence

from paceline.base.errors import JobError, PacelineError
from paceline.base.events import Event, announce, warn
from paceline.base.tasks import at_most, first
from paceline.base.values import Json
from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.keys import EVENTS_KEPT
from paceline.bus.pipeline import Command
from paceline.checkpoint.metrics_log import MetricsLog
from paceline.checkpoint.run_folder import SAMPLES
from paceline.checkpoint.store import FROZEN, CheckpointId
from paceline.config.data import Split
from paceline.config.data_source import HELD_OUT
from paceline.config.job import Job
from paceline.data.feed.feed import Feed, sweep_feeds
from paceline.data.splits.held_out_parts import parts_of
from paceline.service.spans import note_step, record
from paceline.wire.cursor import Cursor
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.shards import Save
from paceline.wire.messages.training import Done, Dropped, Progress
from paceline_coordinator.checkpoint_commit import Committer
from paceline_coordinator.job_state import Controls, JobState
from paceline_coordinator.members import Members
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.protocol.actions import (
    Action,
    Commit,
    RecordMetrics,
    Regroup,
    Release,
    Validate,
    WriteSample,
)
from paceline_coordinator.protocol.checkpoint_schedule import CheckpointSchedule
from paceline_coordinator.protocol.delta_schedule import DeltaSchedule
from paceline_coordinator.protocol.recovery import Recovery
from paceline_coordinator.protocol.steps import Steps
from paceline_coordinator.protocol.validation_pass import Validation
from paceline_coordinator.run_folder_io import FolderThread

_TICK_SECONDS = 0.2
_STALL_SECONDS = 10.0
_VALIDATION_STRETCH = 512


async def open_metrics(bus: Bus, disk: FolderThread, state: JobState, step: int) -> MetricsLog:
    run = state.run
    assert run
    progress = (each.message for each in await bus.history(keys.EVENTS) if isinstance(each.message, Progress))
    lines = [*state.recent_lines, *(each.line for each in progress if each.run == run.digest)]
    recent = {line["step"]: line for line in lines}
    state.recent_lines.clear()
    state.recent_lines.extend(recent[each] for each in sorted(recent))
    return await disk.run(MetricsLog, disk.folder.files, step, list(state.recent_lines))


class TrainingLoop:
    def __init__(
        self,
        members: Members,
        disk: FolderThread,
        controls: Controls,
        state: JobState,
        recovery: Recovery,
        metrics: MetricsLog,
        committer: Committer,
        *,
        last_delta: str,
        cuts: Sequence[int],
    ) -> None:
        assert state.run
        self._committer, self._cuts = committer, cuts
        self._members, self._disk, self._controls, self._state = members, disk, controls, state
        self._recovery, self._metrics, self._bus = recovery, metrics, members.bus
        self._run, self._plan = run, plan = state.run, recovery.plan
        self._generation, mode = plan.generation, mode_of(plan.train)
        now, every = time.monotonic(), run.job.train.checkpoint_every
        deltas = (
            DeltaSchedule(run.delta_seconds, self._delta_order, last_delta) if run.delta_seconds else None
        )
        self._checkpoints = CheckpointSchedule(
            plan.owners, self._save_order, every, recovery.committed, now, deltas
        )
        self.steps = Steps(
            plan,
            mode.updates,
            mode.dealer(plan, members.service.member),
            self._checkpoints,
            position=recovery.position,
            recorded=metrics.last_step,
            held_out=[
                part
                for split in HELD_OUT
                if split in run.pins.listings
                for part in parts_of(run.pins.listings[split])
            ],
            best=committer.best,
            filling=recovery.filling,
            previews=run.pins.model.previews,
            now=now,
            may_skip=len(run.checks.skipped_batches) < run.job.train.skip_non_finite,
        )
        self._heard: list[Message] = []
        self._news = asyncio.Event()
        self._advanced = asyncio.Event()
        self._validations: asyncio.Queue[Validate] = asyncio.Queue()
        self._commits: asyncio.Queue[Commit | None] = asyncio.Queue()
        self._carriers: set[str] = set()
        self._cut_short: set[Split] = set()
        self._starved_since: float | None = None
        self._heard_at, self._trouble = now, ""

    async def run(self) -> None:
        """Until the steps are finished or halted, with a checkpoint either way."""
        await sweep_feeds(self._bus)
        self._members.listener = self._on_message
        try:
            async with self._feed(
                self._run.pins.listings["train"], self.steps.position.cursor, self._run.job.train.epochs
            ) as feed:
                self._state.feed = feed
                feeding = map(self._or_fail, (self._supply(feed), self._validate()))
                await first(self._drive(feed), *feeding, self._store(), self._watch())
        except (PacelineError, Regroup) as error:
            if not self.steps.failure:
                raise
            warn(f"the steps since the last checkpoint could not be saved: {error}")
        finally:
            self._members.listener = self._state.feed = None
        if self.steps.failure:
            if not self.steps.position.step:
                await self._disk.run(self._discard_first_values)
            raise self.steps.failure

    def _discard_first_values(self) -> None:
        """Their checkpoint keeps no training, and would hold the run to the settings that failed."""
        store = self._disk.folder.checkpoints
        for checkpoint in store.committed():
            if not checkpoint.step:
                store.discard(checkpoint)

    async def _or_fail(self, work: Awaitable[None]) -> None:
        try:
            await work
        except PacelineError as error:
            self.steps.fail(error)
            self._news.set()
            await asyncio.Future()

    def _on_message(self, message: Message) -> None:
        self._heard.append(message)
        self._news.set()

    async def _drive(self, feed: Feed) -> None:
        steps = self.steps
        while True:
            self._news.clear()
            heard, self._heard, now = self._heard, [], time.monotonic()
            for message in heard:
                steps.on_message(message, now)
                self._note(message, now)
            steps.halting |= self._controls.halting.is_set() or self._recovery.must_hand_over()
            steps.pausing, self._recovery.position = self._recovery.must_regroup(), steps.position
            self._checkpoints.is_asked_for |= self._controls.wants_checkpoint
            self._controls.wants_checkpoint = False
            actions, self._state.position = steps.advance(self._members.membership, now), steps.position
            note_step(steps.position.step)
            await self._perform(actions, feed)
            if steps.is_finished or steps.is_halted:
                return
            if steps.is_paused:
                raise Regroup(
                    "the group is changing its members"
                    if self._plan.ranks
                    else "the shards are changing their copies"
                )
            self._advanced.set()
            self._advanced = asyncio.Event()
            self._warn_if_stalled(now)
            self._time_starvation()
            async with at_most(_TICK_SECONDS):
                await self._news.wait()

    async def _perform(self, actions: list[Action], feed: Feed) -> None:
        commands: list[Command] = []
        for action in actions:
            match action:
                case Outgoing():
                    commands += self._bus.append(action.to, action.message)
                case RecordMetrics():
                    commands += self._record(action.line)
                case Validate():
                    self._validations.put_nowait(action)
                case Commit():
                    self._commits.put_nowait(action)
                case Event():
                    announce(action)
        if commands:
            await self._bus.connection.run(*commands)
        for action in actions:
            if isinstance(action, Release):
                await feed.release(action.batch)
            elif isinstance(action, WriteSample):
                name = f"{SAMPLES}/step-{action.step:08}.{action.sample.suffix}"
                await self._disk.run(self._disk.folder.files.write, name, action.sample.data)

    def _record(self, line: Json) -> list[Command]:
        try:
            self._metrics.append(line)
        except OSError as error:
            raise JobError(f"cannot write the metrics in {self._disk.folder.location}: {error}") from None
        self._state.recent_lines.append(line)
        if line["step"] % (EVENTS_KEPT // 4) == 0:
            self._commits.put_nowait(None)  # The `events` stream holds only so many unpublished lines.
        return self._bus.append(keys.EVENTS, Progress(run=self._run.digest, line=line), keep=EVENTS_KEPT)

    def _feed(self, listing: Json, cursor: Cursor | None, epochs: int | None) -> Feed:
        job = self._run.job
        assert isinstance(job, Job)
        return Feed(
            self._bus,
            self._members.membership,
            job.data,
            job.seed,
            listing["split"],
            listing,
            cursor=cursor,
            epochs=epochs,
            batches_per_step=job.train.batches_per_step,
            cuts=self._cuts,
        )

    async def _supply(self, feed: Feed) -> None:
        updates = self.steps.updates
        while True:
            while not updates.wants_batch:
                await self._advanced.wait()
            updates.offer(await feed.next())
            self._news.set()

    async def _validate(self) -> None:
        while order := await self._validations.get():
            validation = self.steps.validation
            assert validation
            listing = order.part.of(self._run.pins.listings[order.part.split])
            async with self._feed(listing, None, epochs=1) as feed:
                await self._offer_held_out(order.part.split, feed, validation)

    async def _offer_held_out(self, split: Split, feed: Feed, validation: Validation) -> None:
        """In stretches, each released when it is done, so that Redis holds only so much of a large set."""
        most = self._run.job.train.most_held_out_batches(is_last=validation.is_last) or math.inf
        for count in itertools.count(1):
            batch = await feed.next()
            if batch and count > most:
                batch = None
                if split not in self._cut_short:
                    announce(Event(f"{split} stops after {count - 1} batches (train.validation_batches)"))
                self._cut_short.add(split)
            validation.offer(batch)
            self._news.set()
            if batch is None or count % _VALIDATION_STRETCH == 0:
                while validation.is_waiting:
                    await self._advanced.wait()
                if batch is None:
                    return
                await feed.release(batch)

    async def _store(self) -> None:
        while True:
            commit = await self._commits.get()
            problem = await self._disk.run(self._committer.commit, commit)
            if not commit:
                continue
            if commit.since is None and not problem and self._recovery.filling.wants_checkpoint:
                manifest, stored = await self._disk.run(
                    self._disk.folder.checkpoints.open, CheckpointId(commit.position.step, self._generation)
                )
                self._recovery.filling.offer(manifest.position, stored)
            if warning := self._checkpoints.finish(problem, time.monotonic()):
                announce(warning)
            self._news.set()

    def _save_order(self, step: int) -> Save:
        folder = self._disk.folder.checkpoints.url(CheckpointId(step, self._generation))
        frozen = None if self._committer.frozen else self._disk.folder.files.url(FROZEN)
        return Save(generation=self._generation, step=step, folder=folder, frozen_folder=frozen)

    def _delta_order(self, step: int, since: str) -> Save:
        folder = self._disk.folder.deltas.url(CheckpointId(step, self._generation))
        return Save(generation=self._generation, step=step, folder=folder, since=since)

    async def _watch(self) -> None:
        while True:
            await self._members.membership.changed()
            self._news.set()

    def _note(self, message: Message, now: float) -> None:
        if isinstance(message, Dropped):
            self._trouble = f"; {message.trainer} says: {message.reason}"
            return
        self._heard_at, self._trouble = now, ""
        if isinstance(message, Done) and message.carrier and message.carrier not in self._carriers:
            self._carriers.add(message.carrier)
            announce(Event(f"parameters travel by {message.carrier}"))

    def _time_starvation(self) -> None:
        now, since = time.time(), self._starved_since
        if since:
            record("data", self.steps.position.step + 1, since, now - since)
        self._starved_since = now if self.steps.is_waiting_for_data else None

    def _warn_if_stalled(self, now: float) -> None:
        if now - self._heard_at < _STALL_SECONDS:
            return
        self._heard_at, membership = now, self._members.membership
        silent = [shard for shard in self._plan.holders if not membership.is_live(shard)]
        if silent or self._trouble or not membership.working("trainer"):
            awaited = f"{', '.join(silent)} to be heard again, or a spare" if silent else "a trainer"
            warn(f"step {self.steps.position.step + 1} is waiting for {awaited}{self._trouble}")
