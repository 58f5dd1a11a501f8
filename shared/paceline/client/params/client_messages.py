"""Messages between clients, over the bus. A handler runs once for each, and in order for each sender.

A handler may send messages too, and wait for them. Those are one *depth* below the message that it is
handling, and each depth has a queue of its own. So no message waits behind one that is waiting for it.
"""

import asyncio
import inspect
import itertools
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import msgpack

from paceline.base.errors import InputError, JobError, error_for, suggest
from paceline.bus.bus import Bus, Envelope
from paceline.bus.membership import Membership
from paceline.client.params.shard_connection import ClientSettings
from paceline.transport.call_deduplication import CallLog
from paceline.wire.message import Message
from paceline.wire.messages.calls import Letter, LetterAnswered, Working
from paceline.wire.messages.errors import Failed

log = logging.getLogger(__name__)

Handler = Callable[[str, Any], Any]
"""Takes the sender's id and the value that it sent. What it returns goes back."""

SERVICE = "client"
_MAX_BODY_BYTES = 16 << 20
_POLL_SECONDS = 0.1
_DRAIN_SECONDS = 5.0
_MOST_HANDLERS = 1024
"""Threads start only when none is idle. With few, all could be waiting for handlers that have none."""

DEPTH = ContextVar("depth", default=0)
"""Of the messages that the calling code sends: 0, but in a handler."""


def member_for(client: str) -> str:
    return f"{SERVICE}-{client}-{secrets.token_hex(3)}"


def pack(value: Any) -> bytes:
    try:
        body: bytes = msgpack.packb(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"a message holds only numbers, strings, bytes, lists, dicts and None: {error}"
        ) from None
    if len(body) > _MAX_BODY_BYTES:
        raise InputError(f"a message has at most {_MAX_BODY_BYTES:,} bytes, not {len(body):,}; use a Sender")
    return body


def _unpack(body: bytes) -> Any:
    return msgpack.unpackb(body, strict_map_key=False)


class Mailbox:
    def __init__(self, bus: Bus, client: str, settings: ClientSettings, handlers: dict[str, Handler]) -> None:
        self.client, self.member, self.handlers = client, member_for(client), handlers
        self._bus, self._settings = bus, settings
        self._calls: CallLog[asyncio.Task[Message]] = CallLog()
        self._locks: dict[tuple[str, int], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._replies: WeakSet[asyncio.Task[None]] = WeakSet()
        self._threads = ThreadPoolExecutor(_MOST_HANDLERS, "handler")  # The loop would wait for its own.
        self._serials = itertools.count(1)

    async def send(self, to: str, kind: str, body: bytes, depth: int) -> Any:
        """A message goes to one process only, so a client that restarts never gets it again."""
        async with self._locks[to, depth]:
            member, patience = await self._find(to), min(1.0, self._settings.request_timeout / 4)
            about = {"line": f"{self.member}/{depth}", "serial": next(self._serials), "patience": patience}
            message = Letter(**about, sender=self.client, kind=kind, body=body)
            while isinstance(answer := await self._ask(to, member, message), Working):
                message = message.model_copy(update={"body": b""})
        if isinstance(answer, Failed):
            raise error_for(answer.exit_status, answer.cause)
        assert isinstance(answer, LetterAnswered)
        return _unpack(answer.body)

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as replies:
            async for envelope in self._bus.consume(self.member):
                if isinstance(envelope.message, Letter):
                    self._replies.add(replies.create_task(self._reply(envelope, envelope.message)))
                else:
                    self._bus.refuse(f"{type(envelope.message).__name__} is not for a client")

    async def drain(self) -> None:
        """A handler often tells its program to end, and its answer must still go out."""
        if replies := list(self._replies):
            await asyncio.wait(replies, timeout=_DRAIN_SECONDS)

    async def _find(self, client: str) -> str:
        found: list[str] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.connect_timeout):
                while True:
                    await (membership := Membership()).catch_up(self._bus)
                    members = (beat.member for beat in membership.live(SERVICE))
                    found = [each for each in members if each.rpartition("-")[0] == f"{SERVICE}-{client}"]
                    if len(found) == 1:
                        return found[0]
                    await asyncio.sleep(_POLL_SECONDS)
        raise JobError(
            f"{len(found) or 'no'} live clients have the id {client!r}, after connect_timeout="
            f"{self._settings.connect_timeout:g}; give it to exactly one, as ParamClient(url, id=...)"
        )

    async def _ask(self, client: str, member: str, message: Letter) -> Message:
        try:
            async with asyncio.timeout(self._settings.request_timeout):
                return await self._bus.request(member, message, Message)
        except TimeoutError:
            raise JobError(
                f"client {client!r} has been silent for request_timeout={self._settings.request_timeout:g}; "
                "its handler may or may not have run"
            ) from None

    async def _reply(self, envelope: Envelope, message: Letter) -> None:
        if self._calls.is_new(message.line, message.serial):
            handling = asyncio.create_task(self._handle(message))
            self._calls.add(message.line, message.serial, handling, time.monotonic())
        if work := self._calls.find(message.line, message.serial, time.monotonic()):
            await asyncio.wait([work], timeout=message.patience)
            await self._bus.reply(envelope, work.result() if work.done() else Working())

    async def _handle(self, message: Letter) -> Message:
        if not (handler := self.handlers.get(message.kind)):
            fix = suggest(message.kind, self.handlers) if self.handlers else "Give it one with `on_message`."
            return Failed.of(InputError(f"client {self.client!r} has no handler for {message.kind!r}. {fix}"))
        try:
            result = self._threads.submit(_run, handler, message)
            return LetterAnswered(body=await asyncio.wrap_future(result))
        except Exception as error:
            log.warning("the handler for %r raised", message.kind, exc_info=True)
            return Failed.of(
                JobError(f"client {self.client!r} raised {error!r} in its handler for {message.kind!r}")
            )


def _run(handler: Handler, message: Letter) -> bytes:
    depth = message.line.rpartition("/")[2]
    DEPTH.set(1 + int(depth) if depth.isdecimal() else 1)
    result = handler(message.sender, _unpack(message.body))
    return pack(asyncio.run(result) if inspect.iscoroutine(result) else result)
