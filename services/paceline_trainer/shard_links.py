"""A trainer's line to one shard, on one of the three carriers.

A link that raised or was cancelled is closed and never used again.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from paceline.base.address import Address
from paceline.base.errors import MessageError
from paceline.base.tasks import together
from paceline.bus.bus import Bus
from paceline.channel.connection import STALL_SECONDS, Connection
from paceline.channel.handshake import check_token, introduce
from paceline.channel.memory import attach
from paceline.service.service import Service
from paceline.wire.message import Message
from paceline.wire.messages.parameters import (
    PIECE_BYTES,
    Accepted,
    Declined,
    Pull,
    Pulled,
    Push,
    Request,
    SegmentRef,
    Share,
    Shared,
    Upload,
    Write,
)
from paceline.wire.messages.shards import Endpoint
from paceline.wire.messages.training import JobPlan

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)

_CONNECT_SECONDS = 3.0
_PIECES_IN_FLIGHT = 4
_NOTHING = memoryview(b"")


class ShardDeclined(OSError):
    pass


class Link(Protocol):
    carrier: str
    weights: memoryview | None
    """The shard's own memory, where it is shared."""

    async def pull(self, pull: Pull, into: memoryview) -> None: ...
    async def ask(self, request: Request, expect: type[M]) -> M: ...
    async def push(self, push: Push, pushed: memoryview) -> None: ...
    async def write(self, generation: int, values: memoryview) -> None: ...
    def close(self) -> None: ...


async def open_link(
    service: Service, plan: JobPlan, shard: Endpoint, step: int, gradients: SegmentRef | None
) -> Link:
    """On the fastest carrier that `plan.transport` allows and that works."""
    check_token(shard, service.secret)
    if plan.transport == "bus":
        return BusLink(service.bus, shard.member)
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            link = DirectLink(await Connection.open(Address.parse(shard.address)))
    except OSError as error:
        problem = f"cannot reach {shard.member} at {shard.address} ({str(error) or 'no answer'})"
        if plan.transport == "tcp":
            raise ConnectionError(problem) from None
        log.warning("%s; using the bus", problem)
        return BusLink(service.bus, shard.member)
    try:
        await introduce(link.connection, shard, service.secret)
        if plan.transport == "auto" and gradients:
            await link.share(Share(generation=plan.generation, step=step, gradients=gradients))
    except BaseException:
        link.close()
        raise
    return link


class DirectLink:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.carrier = "direct TCP"
        self._turn = asyncio.Lock()
        self.weights: memoryview | None = None

    async def share(self, share: Share) -> None:
        shared = await self._call(share, Shared)
        self.weights = attach(shared.weights) if shared.weights else None
        if self.weights is not None:
            self.carrier = "shared memory"

    async def pull(self, pull: Pull, into: memoryview) -> None:
        await self._call(pull, Pulled, into=into)

    async def ask(self, request: Request, expect: type[M]) -> M:
        return await self._call(request, expect)

    async def push(self, push: Push, pushed: memoryview) -> None:
        if self.weights is None or push.narrow:
            await self._call(push, Accepted, payload=pushed)
        else:
            await self._call(push.model_copy(update={"shared": True}), Accepted)

    async def write(self, generation: int, values: memoryview) -> None:
        for at in range(0, len(values), PIECE_BYTES):
            await self._call(_write(generation, values, at), Accepted)

    def close(self) -> None:
        self.connection.close()

    async def _call(
        self, request: Request, expect: type[M], payload: memoryview = _NOTHING, into: memoryview = _NOTHING
    ) -> M:
        async with self._turn:
            await self.connection.send(request, payload)
            message, size = await self.connection.receive()
            answer = _checked(message, expect)
            if size != len(into):
                raise MessageError(f"a shard sent {size:,} bytes for {len(into):,}")
            await self.connection.read_into(into)
        return answer


class BusLink:
    """Moves bytes in pieces, a few at a time, so that Redis never holds more than those."""

    carrier = "Redis streams"
    weights: memoryview | None = None

    def __init__(self, bus: Bus, shard: str) -> None:
        self._bus = bus
        self._shard = shard

    async def pull(self, pull: Pull, into: memoryview) -> None:
        async def pull_piece(at: int) -> None:
            piece = into[at : at + PIECE_BYTES]
            bounds = {"start": pull.start + at, "stop": pull.start + at + len(piece)}
            piece[:] = (await self._call(pull.model_copy(update=bounds), Pulled)).data

        await _in_pieces(len(into), pull_piece)

    async def ask(self, request: Request, expect: type[M]) -> M:
        return await self._call(request, expect)

    async def push(self, push: Push, pushed: memoryview) -> None:
        name = secrets.token_hex(8)

        def upload(at: int) -> Upload:
            data = bytes(pushed[at : at + PIECE_BYTES])
            return Upload(generation=push.generation, step=push.step, upload=name, offset=at, data=data)

        await _in_pieces(len(pushed), lambda at: self._call(upload(at), Accepted))
        await self._call(push.model_copy(update={"upload": name}), Accepted)

    async def write(self, generation: int, values: memoryview) -> None:
        await _in_pieces(len(values), lambda at: self._call(_write(generation, values, at), Accepted))

    def close(self) -> None:
        pass

    async def _call(self, request: Request, expect: type[M]) -> M:
        async with asyncio.timeout(2 * STALL_SECONDS):
            return _checked(await self._bus.request(self._shard, request, Message, resend=5), expect)


def _write(generation: int, values: memoryview, at: int) -> Write:
    return Write(generation=generation, offset=at, data=bytes(values[at : at + PIECE_BYTES]))


async def _in_pieces(size: int, move: Callable[[int], Coroutine[Any, Any, object]]) -> None:
    offsets = iter(range(0, size, PIECE_BYTES))

    async def mover() -> None:
        for at in offsets:
            await move(at)

    await together(*(mover() for _ in range(_PIECES_IN_FLIGHT)))


def _checked(answer: Message, expect: type[M]) -> M:
    if isinstance(answer, Declined):
        raise ShardDeclined(answer.reason)
    if not isinstance(answer, expect):
        raise MessageError(f"a shard answered with {type(answer).__name__}, not {expect.__name__}")
    return answer
