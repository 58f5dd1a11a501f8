"""What a coordinator serves beyond the probes: the dashboard with its buttons, and the job's /metrics.

One that stands by serves the page too, from the run folder, and passes actions on to the one that leads.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pydantic import ValidationError

from paceline.base.errors import InputError, JobError, suggest
from paceline.base.tasks import at_most
from paceline.base.values import MOST_REPLICAS, Json
from paceline.bus import leader_lease as lease
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.submission_record import current_submission
from paceline.config.launch import SERVICES
from paceline.dashboard.token import token_of
from paceline.launch.service_commands import LAUNCHER
from paceline.service.metrics import Gauge
from paceline.wire.message import Message
from paceline.wire.messages.members import Checkpoint, Scale, Stop
from paceline_coordinator.members import Members
from paceline_coordinator.monitor.monitor import Monitor

if TYPE_CHECKING:
    from aiohttp.web import Application

_SEND_SECONDS = 3.0


class Dashboard:
    def __init__(self, members: Members, folder: RunFolder) -> None:
        self.monitor: Monitor | None = None
        """While this coordinator leads."""
        self._members, self._folder = members, folder
        self.is_watched: Callable[[], bool] = lambda: False

    def add_to(self, app: "Application") -> None:
        from paceline.dashboard.run_view import RunView
        from paceline.dashboard.web_app import PRESENCE_SECONDS, DashboardApp

        service = self._members.service
        view = RunView(
            self._folder,
            lambda: monitor.overview if (monitor := self.monitor) else None,
            lambda: monitor.unpublished.copy() if (monitor := self.monitor) else (),
            lambda: monitor.event_log.events.copy() if (monitor := self.monitor) else (),
        )
        actions = {"checkpoint": self._checkpoint, "scale": self._scale, "stop": self._stop}
        host = service.http.getsockname()[0] if service.http else ""
        page = DashboardApp([view], host, token_of(service.secret) if service.secret else None, actions)
        page.add_to(app)
        self.is_watched = lambda: time.monotonic() - page.watched_at < 2 * PRESENCE_SECONDS

    def gauges(self) -> Iterator[Gauge]:
        yield Gauge("leading", "Whether this coordinator leads the job.", self.monitor is not None)
        if not (self.monitor and (overview := self.monitor.overview)):
            return
        line = self.monitor.throughput.line
        figures = [
            ("step", "Steps finished. A rollback lowers it.", overview.step),
            ("batches", "Batches in the weights.", line.get("batches")),
            ("tokens", "Tokens in the weights.", line.get("tokens")),
            ("loss", "The last step's training loss.", overview.loss),
            ("gradient_norm", "The last step's gradient norm.", line.get("gradient_norm")),
            ("skipped_records", "Bad records that were skipped.", overview.skipped_records),
            ("remaining_seconds", "An estimate of the time left.", overview.seconds_left),
        ]
        yield from (Gauge(name, meaning, value) for name, meaning, value in figures if value is not None)
        for kind, count in self.monitor.event_log.counts.items():
            yield Gauge("marks_total", "Kills, joins, checkpoints and the like.", count, {"kind": kind})
        for stage in overview.stages:
            yield Gauge("replicas", "Members that take work.", stage.replicas, {"stage": stage.service})
            yield Gauge("queue_length", "Work that waits.", stage.queue or 0, {"stage": stage.service})
        for part, share in overview.bottleneck.shares.items() if overview.bottleneck else ():
            yield Gauge("step_time_ratio", "Where a recent step's time went.", share, {"part": part})

    async def _checkpoint(self, _: Json) -> None:
        await self._send(Checkpoint(), None)

    async def _stop(self, _: Json) -> None:
        await self._send(Stop(), self._launcher())

    async def _scale(self, body: Json) -> None:
        try:
            scale = Scale.model_validate(body, strict=True)
        except ValidationError:
            example = '{"replicas": {"trainer": 2}}'
            raise InputError(f"give counts from 1 to {MOST_REPLICAS}, such as {example}") from None
        for service in scale.replicas.keys() - set(SERVICES):
            raise InputError(f"there is no service {service!r}. {suggest(service, SERVICES)}")
        if not (launcher := self._launcher()):
            raise JobError("this job has no launcher; start or end its processes yourself")
        if submission := await asyncio.to_thread(current_submission, self._folder):
            raise JobError(f"this job's processes belong to {submission.on}; use `paceline scale`")
        await self._send(scale, launcher)

    def _launcher(self) -> str | None:
        """The job's head, even if it is silent just now. Machines that have joined have launchers too."""
        return LAUNCHER if any(beat.member == LAUNCHER for beat in self._members.membership.known()) else None

    async def _send(self, message: Message, member: str | None) -> None:
        """To the leading coordinator, unless another member is named."""
        bus = self._members.bus
        async with at_most(_SEND_SECONDS):
            if inbox := member or await lease.holder(bus):
                return await bus.send(inbox, message)
        raise JobError("the job is between coordinators, or has lost Redis; try again in a moment")
