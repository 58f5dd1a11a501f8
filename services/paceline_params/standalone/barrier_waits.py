"""Keeps clients waiting at barriers, and watches their heartbeats."""

import asyncio
import time
from collections import defaultdict

from paceline.base.tasks import first
from paceline.bus.bus import Bus
from paceline.bus.membership import HEARTBEAT_SECONDS, Membership
from paceline.wire.messages.table_calls import Arrive, Released
from paceline_params.standalone.barrier import Barrier, Releases


class BarrierWaits:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._membership = bus, Membership()
        self._barriers: dict[str, Barrier] = defaultdict(Barrier)
        self._arrivals: dict[tuple[str, str], tuple[Arrive, float]] = {}
        """Each member's last arrival and its time, by table and client."""
        self._waiting: dict[tuple[str, str], asyncio.Future[str | None]] = {}
        self._needed = asyncio.Event()

    async def arrive(self, call: Arrive) -> Released:
        barrier, key = self._barriers[call.table], (call.table, call.client)
        self._needed.set()
        releases = barrier.arrive(call.client, call.kind, call.members)
        self._release(call.table, {call.client: "another client with this id has come; give each its own"})
        self._arrivals[key] = (call, time.monotonic())
        release = self._waiting[key] = asyncio.get_running_loop().create_future()
        self._release(call.table, releases)
        await asyncio.wait([release], timeout=call.timeout)
        if not release.done():
            problem = f"after {call.timeout:g} s, {barrier.describe(call.kind)}"
            self._release(call.table, {call.client: problem})
            barrier.withdraw(call.client)
        return Released(problem=release.result())

    async def watch(self) -> None:
        await self._needed.wait()
        await first(self._membership.watch(self._bus), self._detect_deaths())

    async def _detect_deaths(self) -> None:
        while True:
            await self._membership.changed(HEARTBEAT_SECONDS)
            for (table, client), (call, since) in list(self._arrivals.items()):
                if client not in self._barriers[table].members:
                    del self._arrivals[table, client]
                elif self._membership.departure(call.member):
                    self._release(table, self._barriers[table].lose(client, "closed without leaving"))
                elif min(self._membership.silence(call.member), time.monotonic() - since) > call.silence:
                    why = f"has been silent for {call.silence:g} s"
                    self._release(table, self._barriers[table].lose(client, why))

    def _release(self, table: str, releases: Releases) -> None:
        for client, problem in releases.items():
            if release := self._waiting.pop((table, client), None):
                release.set_result(problem)
