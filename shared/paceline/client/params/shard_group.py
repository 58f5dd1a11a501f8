"""A line to every shard, and calls that go to several at once."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

from paceline.base.errors import InputError, JobError, PacelineError, error_for
from paceline.base.tasks import together
from paceline.bus.bus import Bus
from paceline.client.params.errors import ShardUnreachable
from paceline.client.params.restart_notices import RestartNotices
from paceline.client.params.shard_connection import Line, Settings, Surroundings
from paceline.client.params.shard_discovery import Directory
from paceline.transport.call_links import Into
from paceline.transport.direct_connection import NOTHING
from paceline.wire.message import Message
from paceline.wire.messages.calls import MAX_PAYLOAD_BYTES, Call, Goodbye, Outcome, Restarted
from paceline.wire.messages.errors import Failed

O = TypeVar("O", bound=Outcome)  # noqa: E741

_GOODBYE_SECONDS = 0.5


class ShardCall(NamedTuple):
    """One shard's share of a call."""

    call: Call
    payload: memoryview = NOTHING
    into: Into = None


class ShardGroup:
    def __init__(self, around: Surroundings, in_job: bool) -> None:
        self.around, self.notices, self.in_job = around, around.notices, in_job
        self.count = len(around.first_met)
        self.lines = [Line(around, index) for index in range(self.count)]

    @classmethod
    async def find(cls, bus: Bus, secret: str | None, settings: Settings) -> Self:
        directory = Directory(bus)
        try:
            async with asyncio.timeout(settings.connect_timeout):
                seats = await directory.everyone()
        except TimeoutError:
            raise ShardUnreachable(
                f"found no whole set of shards within connect_timeout={settings.connect_timeout:g}: "
                f"{directory.findings}. Start each with `paceline-params serve --shard INDEX --shards COUNT`."
            ) from None
        around = Surroundings(bus, secret, settings, RestartNotices(), [seat.endpoint for seat in seats])
        return cls(around, seats[0].in_job)

    async def connect(self) -> None:
        await together(*(line.connect() for line in self.lines))

    async def ask(self, index: int, call: Call, expect: type[O]) -> O:
        ((outcome, _),) = await self.send({index: ShardCall(call)}, expect)
        return outcome

    async def ask_all(self, call: Call, expect: type[O]) -> list[O]:
        orders = dict.fromkeys(range(self.count), ShardCall(call))
        return [outcome for outcome, _ in await self.send(orders, expect)]

    async def send(
        self, orders: Mapping[int, ShardCall], expect: type[O], lines: Mapping[int, Line] | None = None
    ) -> list[tuple[O, memoryview]]:
        """Every shard's share runs to its end, also if another's fails."""
        for order in orders.values():
            check_size(max(len(order.payload), sum(map(len, order.into or ()))))
        used = {index: (lines or self.lines)[index] for index in orders}
        calls = [used[index].call(*order) for index, order in orders.items()]
        ends = [await calls[0]] if len(calls) == 1 else await asyncio.gather(*calls, return_exceptions=True)
        restarts = {
            index: (line.endpoint.member, end[0])
            for (index, line), end in zip(used.items(), ends, strict=True)
            if isinstance(end, tuple) and isinstance(end[0], Restarted)
        }
        if restarts:
            raise self.notices.note(restarts)
        return [_outcome(end, expect) for end in ends]

    async def close(self) -> None:
        with suppress(TimeoutError, PacelineError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await self.send(
                    {at: ShardCall(Goodbye()) for at, line in enumerate(self.lines) if line.carrier}, Outcome
                )
        for line in self.lines:
            line.close()


def check_size(size: int) -> None:
    if size > MAX_PAYLOAD_BYTES:
        raise InputError(
            f"one call may move {MAX_PAYLOAD_BYTES:,} bytes to or from a shard, not {size:,}; "
            "split it, or add shards"
        )


def _outcome(end: tuple[Message, memoryview] | BaseException, expect: type[O]) -> tuple[O, memoryview]:
    if isinstance(end, BaseException):
        raise end
    answer, data = end
    if isinstance(answer, Failed):
        raise error_for(answer.exit_status, answer.cause)
    if not isinstance(answer, expect):
        raise JobError(
            f"a shard answered with {type(answer).__name__}, not {expect.__name__}; match its version"
        )
    return answer, data
