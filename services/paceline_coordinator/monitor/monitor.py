"""Watches the job while this coordinator leads it, and keeps its overview and events in the run folder.

It works beside the steps, once a second, and no step ever waits for it.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from paceline.base.events import Event, EventKind, warn
from paceline.base.tasks import at_most, first
from paceline.base.values import Json
from paceline.bus import keys
from paceline.bus.keys import EVENTS_KEPT
from paceline.checkpoint.folder_lease import RENEW_SECONDS
from paceline.checkpoint.json_file import Document
from paceline.checkpoint.run_folder import OVERVIEW, RUN_EVENTS, SPANS, RunFolder, Summary
from paceline.config.job import AnyJob
from paceline.dashboard.bottleneck import find_bottleneck
from paceline.dashboard.events import RunEvents, read_events
from paceline.dashboard.overview import Overview, read_overview
from paceline.dashboard.throughput import Throughput
from paceline.dashboard.time_usage import MemberTime, TimeUsage
from paceline.dashboard.trace import StepEnd, entry_time, gather_timeline
from paceline.dashboard.usage_requests import ask_members
from paceline.data.feed.store import CHUNKS
from paceline.wire.messages.members import AskUsage, Left, Usage
from paceline.wire.messages.training import Progress
from paceline_coordinator.job_state import JobState
from paceline_coordinator.members import Members
from paceline_coordinator.monitor.event_log import EventLog
from paceline_coordinator.monitor.member_views import describe_members, describe_stages
from paceline_coordinator.monitor.tensorboard import TensorBoardWriter
from paceline_coordinator.monitor.usage_windows import UsageWindows
from paceline_coordinator.protocol.actions import departure_event

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_MEMBERS_A_TICK = 50
"""A larger job is asked less often."""
_ANSWER_SECONDS = 1.0
_LAST_ANSWER_SECONDS = 4.0
"""No later question makes up for the last."""
_STALLED_SECONDS = 5.0
_VALIDATION = "validation_"
_DISTURBING: tuple[EventKind, ...] = ("kill", "rollback", "resume")


class Monitor:
    def __init__(
        self,
        members: Members,
        folder: RunFolder,
        state: JobState,
        job: AnyJob,
        is_watched: Callable[[], bool],
    ) -> None:
        self._is_watched = is_watched
        self.overview: Overview | None = None
        self.event_log = EventLog()
        self.unpublished: deque[Json] = deque(maxlen=EVENTS_KEPT)
        """Recent lines of the metrics, where the run folder is on an object store, which gets them late."""
        self._members, self._folder, self._state = members, folder, state
        self._launched_as, self._bus = job, members.bus
        self._is_remote = self._folder.files.local_path(OVERVIEW) is None
        self.throughput, self._windows = Throughput(job.train), UsageWindows()
        self._tensorboard = TensorBoardWriter(self._folder.files) if job.watch.tensorboard else None
        self._earlier = Overview()
        self._usages: dict[str, Usage] = {}
        self._queues: dict[str, int] = {}
        self._notice: tuple[int, str] | None = None
        self._validation: Json | None = None
        self._after = "0"
        self._stepped_at: float | None = None
        self._turn = asyncio.Lock()
        self._faults, self._has_ended = 0, False
        self._stored_mark = self._stored_at = 0.0

    async def run(self) -> None:
        """A fault in here is no reason to end a job."""
        try:
            await self._begin()
            await first(self._follow_members(), self._tick_for_ever())
        except Exception as error:
            log.exception("the monitor has failed")
            warn(f"the dashboard's figures will no longer be renewed: {error}")
        await asyncio.Future()

    def on_event(self, event: Event) -> None:
        """The dashboard shows the latest, and lists those that have a kind."""
        self._notice = (self._step, event.text)
        self.event_log.add(event, self._step, time.time())

    async def conclude(self, summary: Summary) -> Summary:
        """Leave the last overview and spans, and return the summary with the bottleneck of the whole."""
        if self.overview is None:
            return summary
        await self._turn.acquire()  # For good: no tick may follow.
        self._has_ended = True
        try:
            await self._leave_records(summary)
        except Exception as error:
            log.exception("the monitor has failed")
            warn(f"cannot write the last overview: {error}")
        found = self.overview.bottleneck
        return summary.model_copy(update={"bottleneck": found.sentence if found else None})

    async def _leave_records(self, summary: Summary) -> None:
        async with at_most(2 * _ANSWER_SECONDS + _LAST_ANSWER_SECONDS):
            await self._measure()
            if len(ends := list(self._windows.ends)) > 1:
                timeline = await gather_timeline(
                    self._bus, self._members.membership, ends, _LAST_ANSWER_SECONDS
                )
                await self._store(SPANS, timeline)
        line = self.throughput.line
        mean = line[self.throughput.unit] / line["seconds"] if line.get("seconds") else None
        whole = self._compose(self._windows.whole)
        self.overview = whole.model_copy(
            update={"state": summary.state, "error": summary.error, "throughput": mean, "seconds_left": None}
        )
        await self._publish(is_last=True)

    @property
    def _job(self) -> AnyJob:
        """A script's settings are known only once its run is pinned."""
        return self._state.run.job if self._state.run else self._launched_as

    @property
    def _step(self) -> int:
        return self._state.position.step if self._state.position else self._earlier.step

    async def _begin(self) -> None:
        self._windows.start_anew(entry_time(await self._bus.entry_id()))
        with suppress(OSError):
            self._earlier = await asyncio.to_thread(read_overview, self._folder)
            self.event_log.restore((await asyncio.to_thread(read_events, self._folder)).marks)
        self.overview = self._compose(TimeUsage())
        if self._earlier.state == "running":  # Its coordinator died, and others may have since.
            since = await self._bus.entry_id(max(time.time() - self._earlier.time, 0) + RENEW_SECONDS)
            for delivery in await self._bus.history(keys.MEMBERS, since):
                if isinstance(left := delivery.message, Left) and left.crash:
                    self.event_log.add(departure_event(left), self._step, time.time())

    async def _follow_members(self) -> None:
        membership = self._members.membership
        while True:
            self.event_log.observe(
                membership, self._step, time.time(), is_training=bool(self.throughput.line)
            )
            await membership.changed(_TICK_SECONDS)

    async def _tick_for_ever(self) -> None:
        while True:
            await asyncio.sleep(
                _TICK_SECONDS * max(len(self._members.membership.known()) / _MEMBERS_A_TICK, 1)
            )
            async with self._turn:
                await self._tick()

    async def _tick(self) -> None:
        async with at_most(3 * _ANSWER_SECONDS):  # Redis may be away.
            await self._measure()
        self.overview = self._compose(self._windows.recent)
        await self._publish()

    async def _measure(self) -> None:
        faults = sum(self.event_log.counts[kind] for kind in _DISTURBING)
        if faults > self._faults and self._windows.is_timing:
            self._windows.start_anew(entry_time(await self._bus.entry_id()))
        self._faults = faults
        await self._read_steps()
        window = self._windows.next_window()
        ask = AskUsage(since=window[0].time, until=window[1].time) if window else AskUsage()
        answered = await ask_members(self._bus, self._members.membership, ask, _ANSWER_SECONDS)
        usages = {beat.member: usage for beat, usage in answered}
        if window:
            accounts = {beat.member: MemberTime.of(beat.service, usage) for beat, usage in answered}
            self._windows.add(*window, accounts)
        known = {beat.member for beat in self._members.membership.known()}
        self._usages = {member: each for member, each in (self._usages | usages).items() if member in known}
        (chunks,) = await self._bus.connection.run(("XLEN", self._bus.key(CHUNKS)))
        self._queues = {"tokenizer": chunks, "trainer": self._state.feed.ready if self._state.feed else 0}
        for service in ("loader", "params"):
            self._queues[service] = sum(usage.inbox for beat, usage in answered if beat.service == service)

    async def _read_steps(self) -> None:
        if not (run := self._state.run):
            return
        for delivery in await self._bus.history(keys.EVENTS, self._after):
            self._after = f"({delivery.id}"
            if isinstance(progress := delivery.message, Progress) and progress.run == run.digest:
                self._take_step(progress, delivery.id)

    def _take_step(self, progress: Progress, entry_id: str) -> None:
        self.throughput.observe(line := progress.line, progress.total_steps)
        if end := StepEnd.of(line, entry_id):
            self._windows.observe(end)
        self._stepped_at = time.monotonic()
        if figures := {name[len(_VALIDATION) :]: line[name] for name in line if name.startswith(_VALIDATION)}:
            self._validation = figures
        if self._tensorboard:
            self._tensorboard.add(line, entry_time(entry_id))
        if self._is_remote:
            while self.unpublished and self.unpublished[-1]["step"] >= line["step"]:
                self.unpublished.pop()
            self.unpublished.append(line)

    def _compose(self, usage_times: TimeUsage) -> Overview:
        membership, throughput, events = self._members.membership, self.throughput, self.event_log.events
        position = self._state.position
        restarts = self.event_log.restarts(beat.member for beat in membership.known())
        shares = [share for usage in self._usages.values() for share in usage.tables]
        awaited, trainers = self._awaited(), len(membership.working("trainer"))
        return Overview(
            time=time.time(),
            state="running" if throughput.line else "pending",
            dashboard=self._members.service.heartbeats.heartbeat.http,
            mode=self._job.train.mode,
            **(position or self._earlier).model_dump(
                include={"step", "epoch", "loss", "seconds", "skipped_records"}
            ),
            bad_records=position.data_report.get("bad_records", ())
            if position
            else self._earlier.bad_records,
            validation=self._validation or self._earlier.validation,
            steps=throughput.total_steps(),
            epochs=self._job.train.epochs,
            seconds_left=throughput.seconds_left(),
            stalled_seconds=self._stalled_seconds(),
            throughput=throughput.rate(throughput.unit),
            unit=throughput.unit,
            notice=self._notice[1] if self._notice and self._notice[0] == self._step else None,
            waiting_for=awaited,
            bottleneck=None if awaited else find_bottleneck(usage_times, self._job),
            stages=describe_stages(membership, usage_times, self._windows.whole, self._queues, self._job),
            members=describe_members(membership, usage_times, self._usages, restarts),
            tables=tuple(sorted(shares, key=lambda share: (share.name or "", share.shard))),
            audited_batches=position.audited if position else self._earlier.audited_batches,
            disagreements=tuple(each.model_dump() for each in run.checks.disagreements)
            if (run := self._state.run)
            else self._earlier.disagreements,
            waves=math.ceil(self._job.train.batches_per_step / trainers)
            if trainers and self._job.train.trainers_hold_weights
            else None,
            copies=self._job.replicas.copies,
            records=throughput.line.get("records", self._earlier.records),
            seconds_behind=throughput.line.get("seconds_behind"),
            is_watched=self._is_watched(),
            last_mark=events[-1].time if events else None,
        )

    def _awaited(self) -> str | None:
        membership = self._members.membership
        if not self._state.position or self._has_ended:
            return None
        for shard in self._state.shards:
            if not membership.is_live(shard):
                fate = "has left" if membership.departure(shard) else "is silent"
                return f"a shard: {shard} {fate}, and no other has taken its place"
        needed = ("trainer", "loader", "tokenizer") if self._job.replicas.loader else ("trainer",)
        absent = (name for name in needed if not membership.working(name))
        return next((f"a {name}: none is running" for name in absent), None)

    def _stalled_seconds(self) -> float | None:
        if self._stepped_at is None:
            return None
        since, rate = time.monotonic() - self._stepped_at, self.throughput.rate("step")
        usual = self._job.train.round_steps / rate if rate else 0
        return since if since > max(_STALLED_SECONDS, 3 * usual) else None

    async def _publish(self, is_last: bool = False) -> None:
        """Not before a generation has been claimed, since until then the folder may be another job's."""
        if not (self.overview and self._members.service.heartbeats.heartbeat.generation):
            return
        last_mark = self.overview.last_mark
        if (
            last_mark
            and last_mark != self._stored_mark
            and await self._store(RUN_EVENTS, RunEvents(marks=tuple(self.event_log.events)))
        ):
            self._stored_mark = last_mark
        if is_last or not self._is_remote or time.monotonic() - self._stored_at >= RENEW_SECONDS:
            self._stored_at = time.monotonic()
            await self._store(OVERVIEW, self.overview)
        if self._tensorboard:
            await self._tensorboard.flush(is_last)

    async def _store(self, name: str, document: Document) -> bool:
        """A write that fails is made up for by the next."""
        with suppress(OSError):
            await asyncio.to_thread(self._folder.files.write, name, document.dump(), durable=False)
            return True
        return False
