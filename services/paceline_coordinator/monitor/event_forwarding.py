"""Copies the coordinator's log onto the `events` stream, where the launcher shows it."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.keys import EVENTS_KEPT
from paceline.wire.messages.members import Notice

_NOT_FORWARDED = ("paceline.service", "paceline.bus.connection", "aiohttp")
"""The launcher sees a service's start and its trouble with Redis for itself. Bad HTTP is not the job's."""


class LogForwarder(logging.Handler):
    def __init__(self, bus: Bus, on_line: Callable[[str, bool], None]) -> None:
        super().__init__()
        self._bus, self._on_line = bus, on_line
        self._unsent: deque[str] = deque(maxlen=100)
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith(_NOT_FORWARDED):
            text = record.getMessage().encode(errors="backslashreplace").decode()
            self._unsent.append(text)
            self._loop.call_soon_threadsafe(self._on_line, text, record.levelno >= logging.WARNING)
            self._loop.call_soon_threadsafe(self._news.set)

    async def forward(self) -> None:
        logging.getLogger().addHandler(self)
        try:
            while True:
                await self._news.wait()
                self._news.clear()
                await self.flush_to_bus()
        finally:
            logging.getLogger().removeHandler(self)

    async def flush_to_bus(self) -> None:
        while self._unsent:
            await self._bus.send(keys.EVENTS, Notice(text=self._unsent.popleft()), keep=EVENTS_KEPT)
