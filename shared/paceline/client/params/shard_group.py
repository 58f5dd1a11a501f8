"""A connection to every shard, and calls that go to several at once."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

from paceline.base.errors import InputError, JobError, PacelineError, error_for
from paceline.base.tasks import together
from paceline.bus.bus import Bus
from paceline.client.params.errors import ShardUnreachable
from paceline.client.params.restart_tracker import RestartTracker
from paceline.client.params.shard_connection import ClientContext, ClientSettings, ShardConnection
from paceline.client.params.shard_discovery import ShardFinder
from paceline.transport.links import Into
from paceline.transport.payloads import NO_PAYLOAD, Reply
from paceline.wire.messages.calls import MAX_PAYLOAD_BYTES, Call, Goodbye, Outcome, Restarted
from paceline.wire.messages.errors import Failed

O = TypeVar("O", bound=Outcome)  # noqa: E741

_GOODBYE_SECONDS = 0.5


class ShardCall(NamedTuple):
    """One shard's share of a call."""

    call: Call
    payload: memoryview = NO_PAYLOAD
    into: Into = None


class ShardGroup:
    def __init__(self, context: ClientContext, in_job: bool) -> None:
        self.context, self.restarts, self.in_job = context, context.restarts, in_job
        self.count = len(context.first_endpoints)
        self.connections = [ShardConnection(context, index) for index in range(self.count)]

    @classmethod
    async def find(cls, bus: Bus, secret: str | None, settings: ClientSettings) -> Self:
        finder = ShardFinder(bus)
        try:
            async with asyncio.timeout(settings.connect_timeout):
                found = await finder.find_all()
        except TimeoutError:
            raise ShardUnreachable(
                f"found no whole set of shards within connect_timeout={settings.connect_timeout:g}: "
                f"{finder.findings}. Start each with `paceline-params serve --shard INDEX --shards COUNT`."
            ) from None
        context = ClientContext(bus, secret, settings, RestartTracker(), [each.endpoint for each in found])
        return cls(context, found[0].in_job)

    async def connect(self) -> None:
        await together(*(connection.connect() for connection in self.connections))

    async def ask(self, index: int, call: Call, expect: type[O]) -> O:
        ((outcome, _),) = await self.send({index: ShardCall(call)}, expect)
        return outcome

    async def ask_all(self, call: Call, expect: type[O]) -> list[O]:
        by_shard = dict.fromkeys(range(self.count), ShardCall(call))
        return [outcome for outcome, _ in await self.send(by_shard, expect)]

    async def send(
        self,
        by_shard: Mapping[int, ShardCall],
        expect: type[O],
        connections: Mapping[int, ShardConnection] | None = None,
    ) -> list[tuple[O, memoryview]]:
        """Every shard's share runs to its end, also if another's fails."""
        for each in by_shard.values():
            check_size(max(len(each.payload), sum(map(len, each.into or ()))))
        used = {index: (connections or self.connections)[index] for index in by_shard}
        runs = [used[index].call(*each) for index, each in by_shard.items()]
        replies = [await runs[0]] if len(runs) == 1 else await asyncio.gather(*runs, return_exceptions=True)
        reports = {
            index: (connection.endpoint.member, reply[0])
            for (index, connection), reply in zip(used.items(), replies, strict=True)
            if isinstance(reply, tuple) and isinstance(reply[0], Restarted)
        }
        if reports:
            raise self.restarts.note(reports)
        return [_outcome(reply, expect) for reply in replies]

    async def close(self) -> None:
        connected = [index for index, connection in enumerate(self.connections) if connection.carrier]
        with suppress(TimeoutError, PacelineError):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await self.send(dict.fromkeys(connected, ShardCall(Goodbye())), Outcome)
        for connection in self.connections:
            connection.close()


def check_size(size: int) -> None:
    if size > MAX_PAYLOAD_BYTES:
        raise InputError(
            f"one call may move {MAX_PAYLOAD_BYTES:,} bytes to or from a shard, not {size:,}; "
            "split it, or add shards"
        )


def _outcome(reply: Reply | BaseException, expect: type[O]) -> tuple[O, memoryview]:
    if isinstance(reply, BaseException):
        raise reply
    answer, data = reply
    if isinstance(answer, Failed):
        raise error_for(answer.exit_status, answer.cause)
    if not isinstance(answer, expect):
        raise JobError(
            f"a shard answered with {type(answer).__name__}, not {expect.__name__}; match its version"
        )
    return answer, data
