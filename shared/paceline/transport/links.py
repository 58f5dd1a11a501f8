"""The link from a trainer or a `ParamClient` to one shard, on a direct connection or on the bus.

A link that has raised or was cancelled must be closed. If the shard declines a request, that is an OSError.
A trainer's request times out here. A call does not, since its client has a `request_timeout`.
"""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal, TypeVar

from paceline.base.address import Address
from paceline.base.errors import JobError, MessageError, error_for
from paceline.bus.bus import Bus
from paceline.channel.connection import STALL_SECONDS
from paceline.channel.handshake import authenticate_to_listener, check_token
from paceline.channel.memory import attach, reuse_freed_memory
from paceline.transport.direct_connection import DirectConnection
from paceline.transport.payloads import NO_PAYLOAD, Allocator, Reply, in_pieces, private_buffer
from paceline.wire.message import Message
from paceline.wire.messages import parameters as requests
from paceline.wire.messages.calls import AskAgain, Call, CallPiece, Outcome
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import PIECE_BYTES, Accepted, Pull, Pulled, Push, Request
from paceline.wire.messages.shards import Endpoint

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)

Transport = Literal["auto", "tcp", "bus"]
Into = Sequence[memoryview] | None
"""The buffers that an answer's payload fills, one after the other. With None it goes into new memory."""

_CONNECT_SECONDS = 3.0
_DIRECT_TCP = "direct TCP"


class Link(ABC):
    carrier: str
    weights: memoryview | None = None
    """The shard's own memory, if it shares that with this trainer."""
    allocate: Allocator = staticmethod(private_buffer)
    """Any thread may call it. A payload that was built in its memory may be sent without a copy."""
    _uploaded: str | None = None

    @property
    def is_tcp(self) -> bool:
        """Whether weights and gradients go through a socket of its own."""
        return self.carrier == _DIRECT_TCP

    @abstractmethod
    async def exchange(self, request: Message, payload: memoryview = NO_PAYLOAD, into: Into = None) -> Reply:
        """Send a request, and return the shard's answer."""

    @abstractmethod
    async def pull(self, pull: Pull, into: memoryview) -> None: ...

    @abstractmethod
    async def push(self, push: Push, pushed: memoryview) -> None: ...

    async def upload(self, upload: requests.Upload, data: memoryview) -> None:
        """Over TCP, a piece of the next push, which then carries none of its bytes itself."""
        await self.ask(upload, Accepted, data)
        self._uploaded = upload.upload

    @abstractmethod
    def close(self) -> None: ...

    async def ask(
        self, request: Request, expect: type[M], payload: memoryview = NO_PAYLOAD, into: Into = None
    ) -> M:
        answer, _ = await self.exchange(request, payload, into)
        return _expected(answer, expect)


async def open_link(
    bus: Bus,
    shard: Endpoint,
    secret: str | None,
    transport: Transport,
    share: requests.Share | Literal["window"] | None,
    *,
    may_fall_back: bool = True,
) -> Link:
    """On the fastest carrier that `transport` allows and that works. `share` is the memory to offer."""
    check_token(shard, secret)
    if transport == "bus":
        return BusLink(bus, shard.member)
    with ExitStack() as on_failure:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection = await DirectConnection.open(Address.parse(shard.address))
            on_failure.callback(connection.close)
            await authenticate_to_listener(connection, shard, secret)
        except OSError as error:
            problem = f"connecting to {shard.member} at {shard.address} gives {str(error) or 'no answer'}"
            if transport == "tcp" or not may_fall_back:
                raise ConnectionError(problem) from None
            log.warning("%s; using the bus", problem)
            return BusLink(bus, shard.member)
        link = DirectLink(connection)
        if transport == "auto" and share:
            await link.share_memory(share)
        on_failure.pop_all()
        return link


class DirectLink(Link):
    def __init__(self, connection: DirectConnection) -> None:
        self.carrier = _DIRECT_TCP
        self._connection = connection
        self._lock = asyncio.Lock()

    async def share_memory(self, share: requests.Share | Literal["window"]) -> None:
        if isinstance(share, str):
            await self._connection.offer_window()
        elif weights := (await self.ask(share, requests.Shared)).weights:
            self.weights = attach(weights)
        if window := self._connection.window:
            self.allocate = window.allocate
        if window or self.weights is not None:
            self.carrier = "shared memory"

    async def exchange(self, request: Message, payload: memoryview = NO_PAYLOAD, into: Into = None) -> Reply:
        async with self._lock:
            await self._connection.send(request, payload)
            answer, size = await self._connection.receive_frame(idle=not isinstance(request, Request))
            targets, data = _targets(_unless_declined(answer), size, into)
            for target in targets:
                await self._connection.read_into(target)
        return answer, data

    async def pull(self, pull: Pull, into: memoryview) -> None:
        await self.ask(pull, Pulled, into=[into])

    async def push(self, push: Push, pushed: memoryview) -> None:
        if self.weights is not None and not push.narrow:
            push, pushed = push.model_copy(update={"shared": True}), NO_PAYLOAD
        elif self._uploaded:
            push, pushed = push.model_copy(update={"upload": self._uploaded}), NO_PAYLOAD
            self._uploaded = None
        await self.ask(push, Accepted, pushed)

    def close(self) -> None:
        self._connection.close()


class BusLink(Link):
    carrier = "Redis streams"

    def __init__(self, bus: Bus, member: str) -> None:
        reuse_freed_memory()
        self._bus, self._member = bus, member

    async def exchange(self, request: Message, payload: memoryview = NO_PAYLOAD, into: Into = None) -> Reply:
        """A call carries the last piece of its payload itself, and an outcome the first piece of its own."""
        if not isinstance(request, Call | AskAgain):
            return await self._request(request), NO_PAYLOAD
        call_id = {"line": request.line, "serial": request.serial}
        last = max(len(payload) - 1, 0) // PIECE_BYTES * PIECE_BYTES
        await self._upload(payload[:last], partial(CallPiece, **call_id, size=len(payload)))
        answer = await self._request(request.model_copy(update={"data": bytes(payload[last:])}))
        if not isinstance(answer, Outcome):
            return answer, NO_PAYLOAD
        targets, data = _targets(answer, answer.size, into)
        _copy_into(targets, 0, answer.data)
        await self._download(targets, len(answer.data), Outcome, lambda at, _: AskAgain(**call_id, offset=at))
        return answer, data

    async def pull(self, pull: Pull, into: memoryview) -> None:
        def piece(start: int, stop: int) -> Pull:
            return pull.model_copy(update={"start": pull.start + start, "stop": pull.start + stop})

        await self._download([into], 0, Pulled, piece)

    async def push(self, push: Push, pushed: memoryview) -> None:
        name = secrets.token_hex(8)
        piece = partial(requests.Upload, generation=push.generation, step=push.step, upload=name)
        await self._upload(pushed, piece)
        await self.ask(push.model_copy(update={"upload": name}), Accepted)

    def close(self) -> None:
        pass

    async def _upload(self, payload: memoryview, piece: Callable[..., Message]) -> None:
        async def send(start: int, stop: int) -> None:
            _expected(await self._request(piece(offset=start, data=bytes(payload[start:stop]))), Accepted)

        await in_pieces(0, len(payload), send)

    async def _download(
        self,
        targets: Sequence[memoryview],
        received: int,
        expect: type[Outcome] | type[Pulled],
        ask_for: Callable[[int, int], Message],
    ) -> None:
        async def fetch(start: int, stop: int) -> None:
            data = _expected(await self._request(ask_for(start, stop)), expect).data
            if len(data) != stop - start:
                raise MessageError(f"a shard sent a piece of {len(data):,} bytes for {stop - start:,}")
            _copy_into(targets, start, data)

        await in_pieces(received, sum(map(len, targets)), fetch)

    async def _request(self, message: Message) -> Message:
        limit, resend = (2 * STALL_SECONDS, 5.0) if isinstance(message, Request) else (None, 2.0)
        async with asyncio.timeout(limit):
            return _unless_declined(await self._bus.request(self._member, message, Message, resend=resend))


def _unless_declined(answer: Message) -> Message:
    if isinstance(answer, requests.Declined):
        raise ConnectionRefusedError(answer.reason)
    return answer


def _expected(answer: Message, expect: type[M]) -> M:
    if isinstance(answer, expect):
        return answer
    if isinstance(answer, Failed):
        raise error_for(answer.exit_status, answer.cause)
    raise MessageError(f"a shard answered with {type(answer).__name__}, not {expect.__name__}")


def _targets(answer: Message, size: int, into: Into) -> tuple[Sequence[memoryview], memoryview]:
    """The buffers for an answer's payload, and the new memory that they are, if they are not the caller's."""
    if into is None and isinstance(answer, Outcome):
        return [data := private_buffer(size)], data
    targets = into if into and isinstance(answer, Outcome | Pulled) else ()
    if size != (expected := sum(map(len, targets))):
        problem = f"a shard sent {size:,} bytes for {expected:,}"
        if isinstance(answer, Outcome):
            raise JobError(f"{problem}, as its table was made anew; use a new ParamClient")
        raise MessageError(problem)
    return targets, NO_PAYLOAD


def _copy_into(targets: Sequence[memoryview], offset: int, data: bytes) -> None:
    """As if the targets lay end to end."""
    rest = memoryview(data)
    for target in targets:
        if count := len(space := target[offset : offset + len(rest)]):
            space[:], rest = rest[:count], rest[count:]
        offset = max(offset - len(target), 0)
