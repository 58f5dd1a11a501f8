"""The life of a service process: it joins a job, works until the job ends or it is told to go, and leaves.

A service's command is `serve("tokenizer", options, job_file, main)`, where `async def main(service)` calls
`service.ready()` once it takes work, then reads `service.inbox()`. SIGTERM or the end of the job cancels it.
"""

import asyncio
import itertools
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import uvloop

from paceline.base.address import Address
from paceline.base.errors import JobError, PacelineError
from paceline.base.retries import backoff
from paceline.base.tasks import first
from paceline.bus import leader_lease as lease
from paceline.bus.access import Access
from paceline.bus.bus import Bus, Envelope
from paceline.bus.heartbeats import HeartbeatSender, announce_departure, new_member_id
from paceline.service.discovery import find_access
from paceline.service.garbage_collection import end_imports
from paceline.service.http import bind, serve_on_demand, url_of
from paceline.service.logs import start_logging
from paceline.service.metrics import Gauge
from paceline.service.options import ServeOptions
from paceline.service.usage import Meter
from paceline.wire.codec import encode
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.members import AskUsage, Finish, TableShare

if TYPE_CHECKING:
    from aiohttp.web import Application

log = logging.getLogger(__name__)

ABANDONED_SECONDS = 3600.0
_INBOX_SIZE = 64
_DIRECT = ("params", "trainer")
"""The services whose `--listen` is for direct connections."""


class Service:
    def __init__(self, name: str, bus: Bus, options: ServeOptions, secret: str | None = None) -> None:
        self.bus = bus
        self.options = options
        self.secret = secret
        self.heartbeats = HeartbeatSender(bus, name, options.member)
        self.member = self.heartbeats.heartbeat.member
        self.leaving = asyncio.Event()
        """Set on SIGTERM."""
        self.grace = 0.0
        """How many seconds `main` may go on after SIGTERM, to return by itself."""
        self.is_last = False
        """Whether the job is over and this member deletes its keys."""
        self.needs_coordinator = True
        self.gauges: list[Callable[[], Iterable[Gauge]]] = []
        """What /metrics reports beyond the figures that all services have."""
        self.tables: Callable[[], Iterable[TableShare]] = tuple
        """What a shard holds now."""
        self.add_pages: Callable[[Application], None] | None = None
        """Adds to the HTTP routes. It runs in a thread, when the first caller comes."""
        self.http: socket.socket | None = None
        self._meter = Meter(bus)
        self._inbox: asyncio.Queue[Envelope] = asyncio.Queue(_INBOX_SIZE)

    def open_http(self) -> None:
        """Bind the HTTP port, if there is to be one. A coordinator always has one, for its dashboard."""
        options, name = self.options, self.heartbeats.heartbeat.service
        where = options.http or (None if name in _DIRECT else options.listen)
        if options.http_socket is not None:
            self.http = socket.socket(fileno=options.http_socket)
        elif where or name == "coordinator":
            self.http = bind(Address.parse(where or "127.0.0.1"), "--http" if options.http else "--listen")
        else:
            return
        if name in _DIRECT:
            self.heartbeats.update(http=url_of(self.http))
        else:
            url = url_of(self.http, options.advertise)
            self.heartbeats.update(http=url, address=url)
        log.info("serving HTTP at %s", self.heartbeats.heartbeat.http)

    def _all_gauges(self) -> Iterator[Gauge]:
        yield Gauge("ready", "Whether /readyz answers 200.", not self.heartbeats.why_unready())
        yield Gauge("generation", "The newest generation seen.", self.heartbeats.heartbeat.generation)
        yield Gauge("refused_messages_total", "Malformed or unexpected messages.", self.bus.refused)
        for table in self.tables():
            labels = {"table": table.name or "", "shard": str(table.shard)}
            yield Gauge("table_rows", "Rows that this shard holds.", table.rows, labels)
            yield Gauge("table_bytes", "Memory that they take.", table.bytes, labels)
        for source in self.gauges:
            yield from source()

    def ready(self) -> None:
        end_imports()
        self._meter.start()
        self.heartbeats.update(ready=True)
        log.info("ready, in job %r on Redis at %s", self.bus.job_id, self.bus.connection.address)

    def admit(self, generation: int) -> bool:
        """Whether a message of this generation may be heeded. All older ones are refused from then on."""
        if generation < self.heartbeats.heartbeat.generation:
            return False
        self.heartbeats.update(generation=generation)
        return True

    async def inbox(self) -> AsyncIterator[Envelope]:
        while True:
            yield await self._inbox.get()

    def refuse(self, delivery: Envelope) -> None:
        """Count a message that this service has no use for."""
        self.bus.refuse(
            f"{type(delivery.message).__name__} is not for the {self.heartbeats.heartbeat.service}"
        )

    async def run(self, main: "Main") -> None:
        crash = None
        try:
            await first(
                main(self),
                self.heartbeats.beat(),
                self._read_inbox(),
                self._leave_when_asked(),
                self._miss_coordinator(),
                *([serve_on_demand(self.http, self._application)] if self.http else []),
            )
        except Exception as error:
            crash = None if isinstance(error, PacelineError) else f"crashed with {error!r:.300}"
            raise
        finally:
            with suppress(TimeoutError, PacelineError):
                async with asyncio.timeout(10 if self.is_last else 1):
                    await (
                        self.bus.sweep() if self.is_last else announce_departure(self.bus, self.member, crash)
                    )

    def _application(self) -> "Application":
        from paceline.service.probes import Probes

        app = Probes(self.bus.job_id, self.heartbeats, self._all_gauges).application()
        if self.add_pages:
            self.add_pages(app)
        return app

    async def _read_inbox(self) -> None:
        async for delivery in self.bus.consume(self.member):
            if isinstance(delivery.message, AskUsage):
                usage = await self._meter.read(delivery.message, self._inbox.qsize(), self.tables())
                await self.bus.reply(delivery, usage)
            elif not isinstance(delivery.message, Finish):
                await self._inbox.put(delivery)
            elif self.admit(delivery.message.generation):
                log.info("the job has ended: %s", delivery.message.state)
                return

    async def _miss_coordinator(self) -> None:
        """One that was frozen or cut off while its job ended has missed the news."""
        led_at = math.inf
        for looks in itertools.count():
            await asyncio.sleep(backoff(looks, 2.0, 60.0))
            if not (self.needs_coordinator and self.heartbeats.heartbeat.ready):
                continue
            if await lease.holder(self.bus):
                led_at = time.monotonic()
            elif time.monotonic() - led_at > ABANDONED_SECONDS:
                raise JobError(f"job {self.bus.job_id!r} has had no coordinator for {ABANDONED_SECONDS:g} s")
            else:
                log.info("job %r has no coordinator yet; waiting for one, or for requests", self.bus.job_id)

    async def _leave_when_asked(self) -> None:
        await self.leaving.wait()
        log.info("asked to leave")
        self.heartbeats.update(leaving=True)
        await asyncio.sleep(self.grace)


Main = Callable[[Service], Coroutine[Any, Any, None]]


def serve(name: str, options: ServeOptions, job_file: Path | None, main: Main) -> NoReturn:
    """Run `main` as this process's service, and exit."""
    options = replace(options, member=options.member or new_member_id(name))
    start_logging(name, options.member or name, form=options.log_format)

    async def run_and_exit() -> None:
        # A thread may be minutes deep in a batch, so the process ends without waiting for its threads.
        status = await _exit_status(name, options, job_file, main)
        sys.stdout.flush()
        logging.shutdown()
        os._exit(status)

    uvloop.run(run_and_exit())
    raise AssertionError("unreachable")


async def _exit_status(name: str, options: ServeOptions, job_file: Path | None, main: Main) -> int:
    try:
        await _join(name, options, find_access(options.job_id, job_file), main)
    except PacelineError as error:
        log.error("%s", error)
        if options.error_file:
            options.error_file.write_bytes(encode(Failed.of(error)))
        return error.exit_status
    except Exception:
        log.exception("crashed")
        return 1
    return 0


async def _join(name: str, options: ServeOptions, access: Access, main: Main) -> None:
    async with access.bus() as bus:
        service = Service(name, bus, options, access.secret)
        is_main_thread = threading.current_thread() is threading.main_thread()  # A script may have that.
        for number in (signal.SIGTERM, signal.SIGINT) if is_main_thread else ():
            asyncio.get_running_loop().add_signal_handler(number, service.leaving.set)
        service.open_http()
        await service.run(main)
