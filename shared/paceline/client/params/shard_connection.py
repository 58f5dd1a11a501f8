"""A client's calls to one shard, one at a time, through timeouts, broken connections and restarts.

A call that is sent again keeps its serial, by which the shard knows it. A shard that is busy says so every
second, so the request timeout does not limit the length of a save.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from pydantic import NonNegativeInt, PositiveFloat

from paceline.base.errors import JobError
from paceline.base.tasks import at_most
from paceline.bus.bus import Bus
from paceline.client.params.errors import ShardUnreachable
from paceline.client.params.restart_tracker import RestartTracker
from paceline.client.params.shard_discovery import ShardFinder
from paceline.config.section import Section
from paceline.transport.links import Into, Link, Transport, open_link
from paceline.transport.payloads import NO_PAYLOAD, Reply, private_buffer
from paceline.wire.messages.calls import AskAgain, Call, Goodbye, Working
from paceline.wire.messages.shards import Endpoint

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 1.0
_LOOKUP_AFTER_SECONDS = 1.5
"""After this long with no answer, the client looks whether another process has become that shard."""
_RECONNECT_SECONDS = 0.2


class ClientSettings(Section):
    transport: Transport
    connect_timeout: PositiveFloat
    request_timeout: PositiveFloat
    retries: NonNegativeInt


class ClientContext(NamedTuple):
    """What all of a client's connections share."""

    bus: Bus
    secret: str | None
    settings: ClientSettings
    restarts: RestartTracker
    first_endpoints: list[Endpoint]
    """Which process was each shard when the client connected."""


class ShardConnection:
    def __init__(self, context: ClientContext, index: int) -> None:
        self._context, self._settings = context, context.settings
        self._index, self._count = index, len(context.first_endpoints)
        self._id, self._serial = secrets.token_hex(8), 0
        self._finder = ShardFinder(context.bus)
        self.endpoint = context.first_endpoints[index]
        self._needs_lookup = False
        self._link: Link | None = None

    @property
    def carrier(self) -> str | None:
        return self._link.carrier if self._link else None

    def allocate(self, size: int) -> memoryview:
        """Memory for a payload. Any thread may call it."""
        return link.allocate(size) if (link := self._link) else private_buffer(size)

    async def call(self, call: Call, payload: memoryview = NO_PAYLOAD, into: Into = None) -> Reply:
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
        """It falls back to the bus only after a lookup, since the process that it knew may have died."""
        bus, secret, transport = self._context.bus, self._context.secret, self._settings.transport
        problem = None
        async with at_most(self._settings.connect_timeout):
            while True:
                if self._needs_lookup:
                    self.endpoint = (await self._finder.find_one(self._index, self._count)).endpoint
                try:
                    self._link = await open_link(
                        bus, self.endpoint, secret, transport, "window", may_fall_back=self._needs_lookup
                    )
                    return self._link
                except OSError as error:
                    problem = str(error) or "no answer"
                await asyncio.sleep(_RECONNECT_SECONDS if self._needs_lookup else 0)
                self._needs_lookup = True
        raise ShardUnreachable(
            f"cannot reach shard {self._index} within connect_timeout={self._settings.connect_timeout:g}: "
            f"{problem or self._finder.findings}. Check that it runs, and its --advertise."
        )

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link, self._needs_lookup = None, True

    def _addressed(self, call: Call, size: int) -> Call:
        fields = {
            "line": self._id,
            "serial": self._serial,
            "patience": min(_PATIENCE_SECONDS, self._settings.request_timeout / 4),
            "shard": self._index,
            "shards": self._count,
            "heard": self._context.restarts.acknowledged(self.endpoint.member),
            "newcomer": self.endpoint.member == self._context.first_endpoints[self._index].member,
            "size": size,
        }
        return call.model_copy(update=fields)

    async def _attempt(self, link: Link, call: Call, payload: memoryview, into: Into) -> Reply:
        request: Call | AskAgain = call
        while True:
            async with asyncio.timeout(self._settings.request_timeout) as deadline:
                with self._timing_out_if_replaced(deadline):
                    answer, data = await link.exchange(request, payload, into)
            if not isinstance(answer, Working):
                return answer, data
            request = AskAgain(line=call.line, serial=call.serial, patience=call.patience)
            payload = NO_PAYLOAD

    @contextmanager
    def _timing_out_if_replaced(self, deadline: asyncio.Timeout) -> Iterator[None]:
        """Neither the bus nor a host that has vanished tells of a death."""
        loop = asyncio.get_running_loop()
        started: list[asyncio.Task[None]] = []

        async def watch() -> None:
            with suppress(JobError):  # The number of shards has changed, which the next attempt reports.
                await self._finder.find_one(self._index, self._count, instead_of=self.endpoint.member)
            if not deadline.expired():
                deadline.reschedule(loop.time())

        timer = loop.call_later(_LOOKUP_AFTER_SECONDS, lambda: started.append(loop.create_task(watch())))
        try:
            yield
        finally:
            timer.cancel()
            for task in started:
                task.cancel()
