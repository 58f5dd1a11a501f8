"""Takes the coordinator's events to the dashboard, and over the `events` stream to the launcher."""

import asyncio
from collections import deque
from collections.abc import Callable

from paceline.base.events import Event, subscribed
from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.keys import EVENTS_KEPT
from paceline.wire.messages.members import Notice


class EventForwarder:
    def __init__(self, bus: Bus, to_dashboard: Callable[[Event], None]) -> None:
        self._bus, self._to_dashboard = bus, to_dashboard
        self._unsent: deque[str] = deque(maxlen=100)
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()

    async def forward(self) -> None:
        with subscribed(self._take):
            while True:
                await self._news.wait()
                self._news.clear()
                await self.flush_to_bus()

    async def flush_to_bus(self) -> None:
        while self._unsent:
            await self._bus.send(keys.EVENTS, Notice(text=self._unsent.popleft()), keep=EVENTS_KEPT)

    def _take(self, event: Event) -> None:
        """On any thread."""
        self._unsent.append(event.text)
        self._loop.call_soon_threadsafe(self._to_dashboard, event)
        self._loop.call_soon_threadsafe(self._news.set)
