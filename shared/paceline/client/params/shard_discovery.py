"""Finds which process is which shard, by asking the live params members. Callers bound every wait."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from tenacity import AsyncRetrying

from paceline.base.errors import JobError
from paceline.base.retries import retry_policy
from paceline.base.tasks import cancel
from paceline.bus.bus import Bus
from paceline.bus.membership import Membership
from paceline.wire.messages.calls import AskSeat, SeatHeld

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
"""In seconds."""

FoundShards = dict[tuple[int, int], SeatHeld]
"""By index and count."""


class _NotFoundYet(Exception):
    pass


class ShardFinder:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._seen: FoundShards | None = None

    @property
    def findings(self) -> str:
        """What the last search came to, for an error."""
        where = f"Redis at {self._bus.connection.address}"
        if self._seen is None:
            return f"{where} does not answer"
        found = ", ".join(f"{index} of {count}" for index, count in sorted(self._seen))
        return f"in job {self._bus.job_id!r} on {where}, the shards that answer are: {found or 'none'}"

    async def find_all(self) -> list[SeatHeld]:
        return await self._search(_whole_set)

    async def find_one(self, index: int, count: int, instead_of: str = "") -> SeatHeld:
        def choose(shards: FoundShards) -> SeatHeld | None:
            if (whole := _whole_set(shards)) and len(whole) != count:
                raise JobError(f"there are now {len(whole)} shards and not {count}; make a new ParamClient")
            found = shards.get((index, count))
            return found if found and found.endpoint.member != instead_of else None

        return await self._search(choose)

    async def _search(self, choose: Callable[[FoundShards], T | None]) -> T:
        asking: dict[str, asyncio.Task[SeatHeld]] = {}
        policy = retry_policy(_NotFoundYet, first_pause=_FIRST_PAUSE, longest_pause=_LONGEST_PAUSE)
        self._seen, retrying = None, AsyncRetrying(**policy)

        async def ask_members() -> T:
            await (membership := Membership()).catch_up(self._bus)
            members = membership.working("params")
            for member in set(members) - asking.keys():
                asking[member] = asyncio.create_task(self._bus.request(member, AskSeat(), SeatHeld))
            if members:  # One of them may be dead, so the wait is short at first, and grows with the pauses.
                timeout = min(_FIRST_PAUSE + retrying.statistics["idle_for"], _LONGEST_PAUSE)
                await asyncio.wait([asking[member] for member in members], timeout=timeout)
            self._seen = _by_slot([asking.pop(each).result() for each in members if asking[each].done()])
            if (found := choose(self._seen)) is None:
                raise _NotFoundYet
            return found

        try:
            return await retrying(ask_members)
        finally:
            await cancel(*asking.values())


def _by_slot(answers: list[SeatHeld]) -> FoundShards:
    """Of a job's shards, only those that were loaded last."""
    assigned = [(each.seat, each) for each in answers if each.seat]
    newest = max((slot.loaded_in for slot, _ in assigned), default=0)
    return {(slot.index, slot.count): each for slot, each in assigned if slot.loaded_in == newest}


def _whole_set(shards: FoundShards) -> list[SeatHeld] | None:
    if {count for _, count in shards} != {len(shards)}:
        return None
    return [shards[each] for each in sorted(shards)]
