"""Who is alive, from the `members` stream.

Time is read from the stream's entries, and a long gap between two counts as a short one. So nobody looks
silent because the reader or Redis was frozen. A silent member is live again with its next heartbeat.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from paceline.base.events import Event, announce
from paceline.base.tasks import at_most
from paceline.bus import keys
from paceline.bus.bus import Bus, Envelope
from paceline.wire.messages.members import Heartbeat, Left

T = TypeVar("T")

HEARTBEAT_SECONDS = 0.4
SILENCE_SECONDS = 1.5
MEMBERS_KEPT = 4096
"""The length of the `members` stream, and how many departures a membership remembers."""
_LONGEST_GAP_SECONDS = 1.25 * HEARTBEAT_SECONDS
_FORGET_SECONDS = 600.0


class MemberGone(Exception):
    """The member that was being waited for has left or fallen silent."""

    def __init__(self, member: str, left: Left | None) -> None:
        super().__init__(f"{member} {'left' if left else 'is silent'}")
        self.member, self.left = member, left


class Membership:
    def __init__(self) -> None:
        self.faulty: frozenset[str] = frozenset()
        self._members: dict[str, tuple[Heartbeat, float]] = {}
        self._left: OrderedDict[str, Left] = OrderedDict()
        self._now = self._checked_at = self._stream_time = 0.0
        self._silent: set[str] = set()
        self._live: dict[str | None, list[Heartbeat]] = {}
        self._working: dict[tuple[str, bool], list[str]] = {}
        """Caches by service, which each change clears."""
        self._change = asyncio.Event()

    def live(self, service: str | None = None) -> list[Heartbeat]:
        """The members that are being heard, in the order in which they joined."""
        if service not in self._live:
            beats = (beat for member, (beat, _) in self._members.items() if member not in self._silent)
            self._live[service] = [beat for beat in beats if service in (None, beat.service)]
        return self._live[service].copy()

    def working(self, service: str, *, or_on_trial: bool = False) -> list[str]:
        """The ids of the live members that take work."""
        if (key := (service, or_on_trial)) not in self._working:
            ready = (beat for beat in self.staying(service) if beat.ready)
            self._working[key] = [beat.member for beat in ready if or_on_trial or not beat.on_trial]
        return self._working[key].copy()

    def staying(self, service: str) -> list[Heartbeat]:
        """The live members that take work, or are going to."""
        beats = self.live(service)
        return [beat for beat in beats if not (beat.leaving or beat.left_out or beat.member in self.faulty)]

    def known(self) -> list[Heartbeat]:
        """The members that have not left, silent ones too."""
        return [beat for beat, _ in self._members.values()]

    def is_live(self, member: str) -> bool:
        return member in self._members and member not in self._silent

    def silence(self, member: str) -> float:
        """Seconds since the member was heard; infinite if it has left or was never seen."""
        return self._now - self._members[member][1] if member in self._members else float("inf")

    def departure(self, member: str) -> Left | None:
        return self._left.get(member)

    def set_faulty(self, members: Iterable[str]) -> None:
        """They get no work, whether they have heard so or not."""
        self.faulty = frozenset(members)
        self._working.clear()

    def observe(self, message: Heartbeat | Left, stream_time: float) -> None:
        self._now += min(max(stream_time - self._stream_time, 0.0), _LONGEST_GAP_SECONDS)
        self._stream_time = stream_time
        changed = self._on_left(message) if isinstance(message, Left) else self._on_heartbeat(message)
        if self._update_silent() or changed:
            self._live.clear()
            self._working.clear()
            self._change.set()
            self._change = asyncio.Event()

    async def changed(self, timeout: float | None = None) -> None:
        """Wait until a member joins, leaves, falls silent or says something new, or for `timeout` seconds."""
        async with at_most(timeout):
            await self._change.wait()

    async def wait_for(
        self, service: str, count: int = 1, *, warns: bool = False, or_on_trial: bool = False
    ) -> list[str]:
        """Wait until `count` members of a service take work, saying so every ten seconds."""
        clock = asyncio.get_running_loop().time
        logged_at = clock() - 9
        while len(found := self.working(service, or_on_trial=or_on_trial)) < count:
            if clock() - logged_at >= 10:
                logged_at = clock()
                progress = f": {len(found)} of {count} ready" if count > 1 else ""
                announce(Event(f"waiting for the {service} service{progress}", "warning" if warns else None))
            await self.changed(1)
        return found

    async def while_live(self, member: str, work: Awaitable[T], patience: float = SILENCE_SECONDS) -> T:
        """Await `work`; raise MemberGone once the member has left or been silent for `patience` seconds."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                if self.silence(member) > patience:
                    raise MemberGone(member, self.departure(member))
                await asyncio.wait([task], timeout=HEARTBEAT_SECONDS)
            return task.result()
        finally:
            task.cancel()

    async def catch_up(self, bus: Bus) -> str:
        """Learn who is live now. Returns the id of the last entry read."""
        after = await bus.entry_id(seconds_ago=SILENCE_SECONDS)
        for envelope in await bus.history(keys.MEMBERS, after):
            self._observe_entry(envelope)
            after = envelope.id
        return after

    async def watch(self, bus: Bus, pause: float = 0.1) -> None:
        """Follow the `members` stream for ever. The watcher's own heartbeats keep the clock going."""
        async for envelope in bus.follow(keys.MEMBERS, await self.catch_up(bus), pause):
            self._observe_entry(envelope)

    def _observe_entry(self, envelope: Envelope) -> None:
        if isinstance(envelope.message, Heartbeat | Left):
            self.observe(envelope.message, int(envelope.id.partition("-")[0]) / 1000)

    def _on_heartbeat(self, beat: Heartbeat) -> bool:
        if beat.member in self._left:
            return False
        changed = not self.is_live(beat.member) or self._members[beat.member][0] != beat
        self._members[beat.member] = (beat, self._now)
        self._silent.discard(beat.member)
        return changed

    def _on_left(self, left: Left) -> bool:
        self._members.pop(left.member, None)
        self._silent.discard(left.member)
        self._left.setdefault(left.member, left)
        if len(self._left) > MEMBERS_KEPT:
            self._left.popitem(last=False)
        return True

    def _update_silent(self) -> bool:
        if self._now - self._checked_at < HEARTBEAT_SECONDS / 2:
            return False
        self._checked_at = self._now
        for member in [member for member in self._silent if self.silence(member) > _FORGET_SECONDS]:
            del self._members[member]
        before, self._silent = self._silent, {m for m in self._members if self.silence(m) > SILENCE_SECONDS}
        return before != self._silent
