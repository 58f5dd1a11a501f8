"""Finds who holds which seat, by asking the params members that are alive. Callers bound every wait."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from paceline.base.errors import JobError
from paceline.base.tasks import cancel
from paceline.bus.bus import Bus
from paceline.bus.membership import Membership
from paceline.wire.messages.calls import AskSeat, SeatHeld

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.25

Seats = dict[tuple[int, int], SeatHeld]
"""By index and count."""


class Directory:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._seen: Seats | None = None

    @property
    def findings(self) -> str:
        """What the last search came to, for an error."""
        where = f"Redis at {self._bus.connection.address}"
        if self._seen is None:
            return f"{where} does not answer"
        found = ", ".join(f"{index} of {count}" for index, count in sorted(self._seen))
        return f"in job {self._bus.job_id!r} on {where}, the shards that answer are: {found or 'none'}"

    async def everyone(self) -> list[SeatHeld]:
        return await self._search(_whole_set)

    async def holder(self, index: int, count: int, instead_of: str = "") -> SeatHeld:
        def choose(seats: Seats) -> SeatHeld | None:
            if (whole := _whole_set(seats)) and len(whole) != count:
                raise JobError(f"there are now {len(whole)} shards and not {count}; make a new ParamClient")
            found = seats.get((index, count))
            return found if found and found.endpoint.member != instead_of else None

        return await self._search(choose)

    async def _search(self, choose: Callable[[Seats], T | None]) -> T:
        asking: dict[str, asyncio.Task[SeatHeld]] = {}
        self._seen, pause = None, _FIRST_PAUSE_SECONDS
        try:
            while True:
                await (membership := Membership()).catch_up(self._bus)
                members = membership.working("params")
                for member in set(members) - asking.keys():
                    asking[member] = asyncio.create_task(self._bus.request(member, AskSeat(), SeatHeld))
                if members:
                    await asyncio.wait([asking[member] for member in members], timeout=pause)
                answers = [asking.pop(member).result() for member in members if asking[member].done()]
                seats = self._seen = _by_seat(answers)
                if (found := choose(seats)) is not None:
                    return found
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            await cancel(*asking.values())


def _by_seat(answers: list[SeatHeld]) -> Seats:
    """Of a job's shards, only those that were loaded last."""
    seated = [(each.seat, each) for each in answers if each.seat]
    newest = max((seat.loaded_in for seat, _ in seated), default=0)
    return {(seat.index, seat.count): each for seat, each in seated if seat.loaded_in == newest}


def _whole_set(seats: Seats) -> list[SeatHeld] | None:
    if {count for _, count in seats} != {len(seats)}:
        return None
    return [seats[each] for each in sorted(seats)]
