"""Sends a member's heartbeats, and its departure, to the `members` stream."""

import asyncio
import math
import os
import secrets
import socket
import time

from paceline.base.tasks import at_most
from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.membership import HEARTBEAT_SECONDS, MEMBERS_KEPT
from paceline.wire.messages.members import Heartbeat, Left

_UNREACHABLE_SECONDS = 5.0
_TIMER_SLACK_SECONDS = 0.005
"""A timer that fires early would send one heartbeat twice."""


def new_member_id(name: str) -> str:
    return f"{name}-{secrets.token_hex(3)}"


async def announce_departure(bus: Bus, member: str, crash: str | None = None) -> None:
    """Tell everyone that a member is gone, and delete its inbox."""
    announce = bus.append(keys.MEMBERS, Left(member=member, crash=crash), keep=MEMBERS_KEPT)
    await bus.connection.run(*announce, ("UNLINK", bus.key(member)))


class HeartbeatSender:
    def __init__(self, bus: Bus, service: str, member: str | None = None) -> None:
        self._bus = bus
        self.heartbeat = Heartbeat(
            member=member or new_member_id(service),
            service=service,
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        self._changed = asyncio.Event()
        self._sent_at = -math.inf

    def update(self, **fields: object) -> None:
        """Change what the heartbeat says, and send the next one at once."""
        if any(getattr(self.heartbeat, name) != value for name, value in fields.items()):
            self.heartbeat = self.heartbeat.model_copy(update=fields)
            self._changed.set()

    def why_unready(self) -> str | None:
        if self.heartbeat.leaving:
            return "it is leaving"
        if time.monotonic() - self._sent_at > _UNREACHABLE_SECONDS:
            return "it has not reached Redis"
        return None if self.heartbeat.ready else "it is starting"

    async def beat(self) -> None:
        """Send heartbeats for ever. All members send at the same instants, so readers wake less often."""
        while True:
            self.update(refused=self._bus.refused)
            self._changed.clear()
            await self._bus.send(keys.MEMBERS, self.heartbeat, keep=MEMBERS_KEPT)
            self._sent_at = time.monotonic()
            async with at_most(-time.time() % HEARTBEAT_SECONDS + _TIMER_SLACK_SECONDS):
                await self._changed.wait()
