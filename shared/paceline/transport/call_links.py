"""One exchange with a shard, on a direct connection or on the bus. A link that raised is never used again."""

import asyncio
from collections.abc import Sequence
from typing import Protocol, Self

from paceline.base.address import Address
from paceline.base.errors import JobError
from paceline.bus.bus import Bus
from paceline.channel.handshake import introduce
from paceline.channel.memory import reuse_freed_memory
from paceline.transport.direct_connection import NOTHING, Express
from paceline.transport.shared_window import Room, private_room
from paceline.wire.message import Message
from paceline.wire.messages.calls import AskAgain, Call, CallPiece, Outcome
from paceline.wire.messages.parameters import PIECE_BYTES, Accepted
from paceline.wire.messages.shards import Endpoint

_DIAL_SECONDS = 3.0

Into = Sequence[memoryview] | None
"""Where an outcome's payload goes, one after the other. Without them it goes into new memory."""


class Link(Protocol):
    carrier: str
    room: Room

    async def exchange(
        self, request: Call | AskAgain, payload: memoryview, into: Into
    ) -> tuple[Message, memoryview]: ...
    def close(self) -> None: ...


class DirectLink:
    def __init__(self, connection: Express) -> None:
        self.carrier = "shared memory" if connection.is_shared else "direct TCP"
        self.room: Room = connection.room
        self._connection = connection

    @classmethod
    async def open(cls, endpoint: Endpoint, secret: str | None, *, share: bool) -> Self:
        async with asyncio.timeout(_DIAL_SECONDS):
            connection = await Express.open(Address.parse(endpoint.address))
        try:
            await introduce(connection, endpoint, secret)
            if share:
                await connection.offer_window()
        except BaseException:
            connection.close()
            raise
        return cls(connection)

    async def exchange(
        self, request: Call | AskAgain, payload: memoryview, into: Into
    ) -> tuple[Message, memoryview]:
        await self._connection.send(request, payload)
        answer, size = await self._connection.next_frame()
        if not isinstance(answer, Outcome):
            return answer, NOTHING
        targets, own = _targets(size, into)
        for target in targets:
            await self._connection.read_into(target)
        return answer, own

    def close(self) -> None:
        self._connection.close()


class BusLink:
    """Moves a payload a piece at a time, so that Redis never holds more."""

    carrier = "Redis streams"

    def __init__(self, bus: Bus, member: str) -> None:
        reuse_freed_memory()
        self.room: Room = private_room
        self._bus = bus
        self._member = member

    async def exchange(
        self, request: Call | AskAgain, payload: memoryview, into: Into
    ) -> tuple[Message, memoryview]:
        on_line = {"line": request.line, "serial": request.serial}
        last = max(len(payload) - 1, 0) // PIECE_BYTES * PIECE_BYTES
        for at in range(0, last, PIECE_BYTES):
            data = bytes(payload[at : at + PIECE_BYTES])
            answer = await self._ask(CallPiece(**on_line, size=len(payload), offset=at, data=data))
            if not isinstance(answer, Accepted):
                return answer, NOTHING
        answer = await self._ask(request.model_copy(update={"data": bytes(payload[last:])}))
        if not isinstance(answer, Outcome):
            return answer, NOTHING
        targets, own = _targets(answer.size, into)
        piece, received = memoryview(answer.data), len(answer.data)
        for target in targets:
            while len(target):
                if not len(piece):
                    more = await self._ask(AskAgain(**on_line, offset=received))
                    if not isinstance(more, Outcome):
                        return more, NOTHING
                    piece, received = memoryview(more.data), received + len(more.data)
                count = min(len(piece), len(target))
                target[:count] = piece[:count]
                target, piece = target[count:], piece[count:]
        return answer, own

    def close(self) -> None:
        pass

    async def _ask(self, message: Message) -> Message:
        return await self._bus.request(self._member, message, Message)


def _targets(size: int, into: Into) -> tuple[Sequence[memoryview], memoryview]:
    if into is None:
        own = private_room(size)
        return [own], own
    if size != (expected := sum(map(len, into))):
        raise JobError(
            f"a shard sent {size:,} bytes for {expected:,}, as its table was made anew; use a new ParamClient"
        )
    return into, NOTHING
