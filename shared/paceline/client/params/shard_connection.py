"""A client's calls to one seat, one at a time, through timeouts, broken connections and restarts.

A call that is sent again keeps its serial, by which the shard knows it. A shard that is busy says so every
second, so the request timeout does not limit the length of a save.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveFloat

from paceline.base.errors import JobError
from paceline.bus.bus import Bus
from paceline.channel.handshake import check_token
from paceline.client.params.errors import ShardUnreachable
from paceline.client.params.restart_notices import RestartNotices
from paceline.client.params.shard_discovery import Directory
from paceline.config.section import Section
from paceline.transport.call_links import BusLink, DirectLink, Into, Link
from paceline.transport.direct_connection import NOTHING
from paceline.transport.shared_window import private_room
from paceline.wire.message import Message
from paceline.wire.messages.calls import AskAgain, Call, Goodbye, Working
from paceline.wire.messages.parameters import Declined
from paceline.wire.messages.shards import Endpoint

log = logging.getLogger(__name__)

Transport = Literal["auto", "tcp", "bus"]

_PATIENCE_SECONDS = 1.0
_SUSPICION_SECONDS = 1.5
"""After this long with no answer, a line looks for a successor in the seat."""
_REDIAL_SECONDS = 0.2


class Settings(Section):
    transport: Transport
    connect_timeout: PositiveFloat
    request_timeout: PositiveFloat
    retries: NonNegativeInt


class Surroundings(NamedTuple):
    """What all of a client's lines share."""

    bus: Bus
    secret: str | None
    settings: Settings
    notices: RestartNotices
    first_met: list[Endpoint]
    """Who held each seat when the client connected."""


class Line:
    def __init__(self, around: Surroundings, index: int) -> None:
        self._around, self._settings = around, around.settings
        self._index, self._count = index, len(around.first_met)
        self._id, self._serial = secrets.token_hex(8), 0
        self._directory = Directory(around.bus)
        self.endpoint = around.first_met[index]
        self._is_doubted = False
        self._link: Link | None = None

    @property
    def carrier(self) -> str | None:
        return self._link.carrier if self._link else None

    def room(self, size: int) -> memoryview:
        """A `Room`, for any thread."""
        return link.room(size) if (link := self._link) else private_room(size)

    async def call(
        self, call: Call, payload: memoryview = NOTHING, into: Into = None
    ) -> tuple[Message, memoryview]:
        self._serial += 1
        retries = 0 if isinstance(call, Goodbye) else self._settings.retries
        for retries_left in range(retries, -1, -1):
            link = self._link or await self.connect()
            try:
                return await self._attempt(link, self._addressed(call, len(payload)), payload, into)
            except BaseException as error:
                self.close()
                if not isinstance(error, OSError):
                    raise
                problem = str(error) or "no answer"
                if retries_left:
                    log.warning("shard %d: %s; sending %s again", self._index, problem, type(call).__name__)
        raise ShardUnreachable(
            f"shard {self._index} ({self.endpoint.member}): {problem}, with request_timeout="
            f"{self._settings.request_timeout:g} and retries={self._settings.retries}. See its log."
        )

    async def connect(self) -> Link:
        problem = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.connect_timeout):
                while True:
                    if self._is_doubted:
                        self.endpoint = (await self._directory.holder(self._index, self._count)).endpoint
                    try:
                        self._link = await self._open()
                        return self._link
                    except OSError as error:
                        problem = f"{self.endpoint.address} gives {str(error) or 'no answer'}"
                    if self._is_doubted and self._settings.transport == "auto":
                        log.warning("shard %d: %s; using the bus", self._index, problem)
                        self._link = BusLink(self._around.bus, self.endpoint.member)
                        return self._link
                    await asyncio.sleep(_REDIAL_SECONDS if self._is_doubted else 0)
                    self._is_doubted = True
        raise ShardUnreachable(
            f"cannot reach shard {self._index} within connect_timeout={self._settings.connect_timeout:g}: "
            f"{problem or self._directory.findings}. Check that it runs, and its --advertise."
        )

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link, self._is_doubted = None, True

    async def _open(self) -> Link:
        check_token(self.endpoint, self._around.secret)
        if self._settings.transport == "bus":
            return BusLink(self._around.bus, self.endpoint.member)
        return await DirectLink.open(
            self.endpoint, self._around.secret, share=self._settings.transport == "auto"
        )

    def _addressed(self, call: Call, size: int) -> Call:
        fields = {
            "line": self._id,
            "serial": self._serial,
            "patience": min(_PATIENCE_SECONDS, self._settings.request_timeout / 4),
            "shard": self._index,
            "shards": self._count,
            "heard": self._around.notices.heard_from(self.endpoint.member),
            "newcomer": self.endpoint.member == self._around.first_met[self._index].member,
            "size": size,
        }
        return call.model_copy(update=fields)

    async def _attempt(
        self, link: Link, call: Call, payload: memoryview, into: Into
    ) -> tuple[Message, memoryview]:
        request: Call | AskAgain = call
        while True:
            async with asyncio.timeout(self._settings.request_timeout) as deadline:
                with self._cut_short_by_a_successor(deadline):
                    answer, data = await link.exchange(request, payload, into)
            if isinstance(answer, Declined):
                raise ConnectionRefusedError(answer.reason)
            if not isinstance(answer, Working):
                return answer, data
            request, payload = AskAgain(line=call.line, serial=call.serial, patience=call.patience), NOTHING

    @contextmanager
    def _cut_short_by_a_successor(self, deadline: asyncio.Timeout) -> Iterator[None]:
        """Neither the bus nor a host that has vanished tells of a death."""
        loop = asyncio.get_running_loop()
        started: list[asyncio.Task[None]] = []

        async def watch() -> None:
            with suppress(JobError):  # The number of shards has changed, which the next attempt reports.
                await self._directory.holder(self._index, self._count, instead_of=self.endpoint.member)
            if not deadline.expired():
                deadline.reschedule(loop.time())

        timer = loop.call_later(_SUSPICION_SECONDS, lambda: started.append(loop.create_task(watch())))
        try:
            yield
        finally:
            timer.cancel()
            for task in started:
                task.cancel()
