"""The I/O around `Steps`: feeds, messages, metrics and commits."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable

from paceline.base.errors import JobError, PacelineError
from paceline.base.tasks import at_most, first
from paceline.base.values import Json
from paceline.bus import keys
from paceline.bus.pipeline import Command
from paceline.checkpoint.run_folder import SAMPLES
from paceline.checkpoint.store import CheckpointId
from paceline.config.data import Split
from paceline.data.feed.feed import Feed, sweep_feeds
from paceline.service.spans import record
from paceline.wire.cursor import Cursor
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.shards import Save
from paceline.wire.messages.training import Done, Dropped, Progress
from paceline_coordinator.checkpoint_commit import Committer
from paceline_coordinator.context import HELD_OUT, Context, PinnedRun
from paceline_coordinator.metrics_log import MetricsLog
from paceline_coordinator.modes.group_dealer import GroupDealer
from paceline_coordinator.monitor.log_forwarding import EVENTS_KEPT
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
from paceline_coordinator.protocol.dealer import Dealer
from paceline_coordinator.protocol.steps import Steps
from paceline_coordinator.protocol.validation import Validation
from paceline_coordinator.shard_assignment import Seated

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_COMPLAIN_SECONDS = 10.0
_VALIDATION_STRETCH = 512
_STUCK_SECONDS = 10.0


async def open_metrics(context: Context, run: PinnedRun, step: int) -> MetricsLog:
    events, digest = await context.service.bus.history(keys.EVENTS), run.digest
    progress = (event.message for event in events if isinstance(event.message, Progress))
    recent = {each.line["step"]: each.line for each in progress if each.run == digest}
    return await context.on_disk(
        MetricsLog, context.folder.files, step, [recent[each] for each in sorted(recent)]
    )


class TrainingLoop:
    def __init__(self, context: Context, run: PinnedRun, seated: Seated, metrics: MetricsLog) -> None:
        self._context, self._run, self._metrics = context, run, metrics
        self._bus = context.service.bus
        self._plan = plan = seated.plan
        self._generation = plan.generation
        now, every = time.monotonic(), run.job.train.checkpoint_every
        self._saves = CheckpointSchedule(plan.holders, self._save_order, every, seated.committed, now)
        self.steps = Steps(
            plan,
            (GroupDealer if plan.ranks else Dealer)(plan, context.service.member),
            self._saves,
            position=seated.position,
            recorded=metrics.last_step,
            splits=[split for split in HELD_OUT if split in run.pins.listings],
            previews=run.pins.model.previews,
            now=now,
        )
        self._committer = Committer(context.folder, run, self._generation, metrics)
        self._heard: list[Message] = []
        self._news = asyncio.Event()
        self._advanced = asyncio.Event()
        self._validations: asyncio.Queue[Validate] = asyncio.Queue()
        self._commits: asyncio.Queue[Commit | None] = asyncio.Queue()
        self._carriers: set[str] = set()
        self._cut_short: set[Split] = set()
        self._starved_since: float | None = None
        self._heard_at, self._trouble = now, ""
        self._failed_at = math.inf

    async def run(self) -> None:
        """Until the steps are finished or halted, with a checkpoint either way."""
        await sweep_feeds(self._bus)
        self._context.listener = self._hear
        try:
            async with self._feed("train", self.steps.position.cursor, self._run.job.train.epochs) as feed:
                self._context.feed = feed
                feeding = map(self._or_fail, (self._supply(feed), self._validate()))
                await first(self._drive(feed), *feeding, self._store(), self._watch())
        except (PacelineError, Regroup) as error:
            if not self.steps.failure:
                raise
            log.warning("the steps since the last checkpoint could not be saved: %s", error)
        finally:
            self._context.listener = self._context.feed = None
        if self.steps.failure:
            if not self.steps.position.step:
                await self._context.on_disk(self._discard_first_values)
            raise self.steps.failure

    def _discard_first_values(self) -> None:
        """Their checkpoint keeps no training, and would hold the run to the settings that failed."""
        store = self._context.folder.checkpoints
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

    def _hear(self, message: Message) -> None:
        self._heard.append(message)
        self._news.set()

    async def _drive(self, feed: Feed) -> None:
        context, steps = self._context, self.steps
        while True:
            self._news.clear()
            heard, self._heard, now = self._heard, [], time.monotonic()
            for message in heard:
                steps.hear(message, now)
                self._note(message, now)
            steps.halting |= context.halting.is_set() or context.must_reseat(context.shards)
            steps.halting |= context.must_regroup(self._plan)
            self._saves.is_asked_for |= context.wants_checkpoint
            context.wants_checkpoint = False
            actions, context.position = steps.advance(context.membership, now), steps.position
            await self._perform(actions, feed)
            if steps.is_finished or steps.is_halted:
                return
            self._check_failure(now)
            self._advanced.set()
            self._advanced = asyncio.Event()
            self._complain(now)
            self._time_starvation()
            async with at_most(_TICK_SECONDS):
                await self._news.wait()

    def _check_failure(self, now: float) -> None:
        """A rank whose peer has failed may be stuck in a collective, and would never write its part."""
        if self.steps.failure and self._plan.ranks and not self._saves.is_snapped:
            self._failed_at = min(self._failed_at, now)
            if now - self._failed_at > _STUCK_SECONDS:
                raise JobError("a rank does not answer")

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
        if commands:
            await self._bus.connection.run(*commands)
        for action in actions:
            if isinstance(action, Release):
                await feed.release(action.ticket)
            elif isinstance(action, WriteSample):
                name = f"{SAMPLES}/step-{action.step:08}.{action.sample.suffix}"
                await self._context.on_disk(self._context.folder.files.write, name, action.sample.data)

    def _record(self, line: Json) -> list[Command]:
        try:
            self._metrics.append(line)
        except OSError as error:
            raise JobError(f"cannot write the metrics in {self._context.folder.location}: {error}") from None
        if line["step"] % (EVENTS_KEPT // 4) == 0:
            self._commits.put_nowait(None)  # The `events` stream holds only so many unpublished lines.
        return self._bus.append(keys.EVENTS, Progress(run=self._run.digest, line=line), keep=EVENTS_KEPT)

    def _feed(self, split: Split, cursor: Cursor | None, epochs: int | None) -> Feed:
        job, listing = self._run.job, self._run.pins.listings[split]
        return Feed(
            self._bus,
            self._context.membership,
            job.data,
            job.seed,
            split,
            listing,
            cursor=cursor,
            epochs=epochs,
        )

    async def _supply(self, feed: Feed) -> None:
        course = self.steps.course
        while True:
            while not course.wants_batch:
                await self._advanced.wait()
            course.offer(await feed.next())
            self._news.set()

    async def _validate(self) -> None:
        while order := await self._validations.get():
            review = self.steps.review
            assert review
            async with self._feed(order.split, None, epochs=1) as feed:
                await self._offer_held_out(order.split, feed, review)

    async def _offer_held_out(self, split: Split, feed: Feed, review: Validation) -> None:
        """In stretches, each released when it is done, so that Redis holds only so much of a large set."""
        most = self._run.job.train.most_held_out_batches(is_last=review.is_last) or math.inf
        for count in itertools.count(1):
            ticket = await feed.next()
            if ticket and count > most:
                ticket = None
                if split not in self._cut_short:
                    log.info("%s stops after %d batches (train.validation_batches)", split, count - 1)
                self._cut_short.add(split)
            review.offer(ticket)
            self._news.set()
            if ticket is None or count % _VALIDATION_STRETCH == 0:
                while review.is_waiting:
                    await self._advanced.wait()
                if ticket is None:
                    return
                await feed.release(ticket)

    async def _store(self) -> None:
        while True:
            commit = await self._commits.get()
            problem = await self._context.on_disk(self._committer.commit, commit)
            if commit:
                self._saves.finish(problem, time.monotonic())
                self._news.set()

    def _save_order(self, step: int) -> Save:
        folder = self._context.folder.checkpoints.url(CheckpointId(step, self._generation))
        return Save(generation=self._generation, step=step, folder=folder)

    async def _watch(self) -> None:
        while True:
            await self._context.membership.changed()
            self._news.set()

    def _note(self, message: Message, now: float) -> None:
        if isinstance(message, Dropped):
            self._trouble = f"; {message.trainer} says: {message.reason}"
            return
        self._heard_at, self._trouble = now, ""
        if isinstance(message, Done) and message.carrier and message.carrier not in self._carriers:
            self._carriers.add(message.carrier)
            log.info("parameters travel by %s", message.carrier)

    def _time_starvation(self) -> None:
        now, since = time.time(), self._starved_since
        if since:
            record("data", self.steps.position.step + 1, since, now - since)
        self._starved_since = now if self.steps.is_waiting_for_data else None

    def _complain(self, now: float) -> None:
        if now - self._heard_at < _COMPLAIN_SECONDS:
            return
        self._heard_at, membership = now, self._context.membership
        silent = [shard for shard in self._plan.holders if not membership.is_live(shard)]
        if silent or self._trouble or not membership.working("trainer"):
            awaited = f"{', '.join(silent)} to be heard again, or a spare" if silent else "a trainer"
            log.warning("step %d is waiting for %s%s", self.steps.position.step + 1, awaited, self._trouble)
