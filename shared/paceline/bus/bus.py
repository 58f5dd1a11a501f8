"""Messages on one job's Redis streams.

Delivery is at least once while Redis lives, and Redis may lose everything: a receiver drops repeats, and
a sender that needs an effect asks again. While Redis is away every call waits, and says so in the log.

A stream entry has the field `m`, an encoded message, and in a request also `reply_to` and `call`.
"""

import asyncio
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from paceline.base.digest import digest
from paceline.base.errors import MessageError, error_for
from paceline.base.events import warn
from paceline.base.retries import backoff
from paceline.base.tasks import at_most
from paceline.bus import keys
from paceline.bus.connection import RedisConnection
from paceline.bus.pipeline import Command
from paceline.wire.codec import decode, encode
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.errors import Failed

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)

Entry = tuple[bytes, dict[bytes, bytes]]
BLOCK_MS = 1000
_READ_COUNT = 64
_FOLLOW_COUNT = 1024


@dataclass(frozen=True, slots=True)
class Envelope:
    message: Message
    id: str = ""
    """The stream entry's id: Redis's time in milliseconds, a dash, and a sequence number."""
    reply_to: str | None = None
    call: str | None = None


class Bus(AbstractAsyncContextManager["Bus"]):
    def __init__(self, url: str, job_id: str) -> None:
        self.job_id = job_id
        self._prefix = keys.prefix(job_id)
        self.connection = RedisConnection(url)
        self.refused = 0
        self._replies = keys.replies()
        self._calls = itertools.count()
        self._waiting: dict[str, asyncio.Future[Message]] = {}
        self._reply_reader: asyncio.Task[None] | None = None

    async def __aexit__(self, *_: object) -> None:
        if self._reply_reader:
            self._reply_reader.cancel()
            await asyncio.wait([self._reply_reader])
            async with at_most(1):
                await self.delete(self._replies)
        await self.connection.close()

    def key(self, name: str) -> str:
        return self._prefix + name

    def append(
        self, stream: str, message: Message, *, keep: int | None = None, **headers: str | None
    ) -> list[Command]:
        """The commands that send a message, for a caller who wants more in the same round trip."""
        key, trim = self.key(stream), ("MAXLEN", "~", keep) if keep else ()
        fields = (part for name, value in headers.items() if value for part in (name, value))
        return [("XADD", key, *trim, "*", "m", encode(message), *fields), ("EXPIRE", key, keys.TTL_SECONDS)]

    async def send(
        self, stream: str, message: Message, *, keep: int | None = None, **headers: str | None
    ) -> None:
        """Add a message to a stream. `keep` bounds a stream that is followed and never consumed."""
        try:
            await self.connection.run(*self.append(stream, message, keep=keep, **headers))
        except ResponseError as error:  # The name may have come in a message.
            if "WRONGTYPE" not in str(error):
                raise
            self.refuse(f"{stream!r} is not a stream")

    async def send_all(self, messages: Iterable[Outgoing]) -> None:
        if commands := [command for to, message in messages for command in self.append(to, message)]:
            await self.connection.run(*commands)

    async def reply(self, request: Envelope, message: Message) -> None:
        if request.reply_to:
            await self.send(request.reply_to, message, call=request.call)

    async def request(self, stream: str, message: Message, expect: type[M], *, resend: float = 2.0) -> M:
        """Ask until there is an answer; the caller bounds the wait. A `Failed` answer is raised."""
        self._reply_reader = self._reply_reader or asyncio.create_task(self._read_replies())
        call, sent = str(next(self._calls)), itertools.count()
        answer = self._waiting[call] = asyncio.get_running_loop().create_future()
        try:
            while not answer.done():
                await self.send(stream, message, reply_to=self._replies, call=call)
                await asyncio.wait([answer], timeout=backoff(next(sent), resend, 30.0))
        finally:
            del self._waiting[call]
        reply = answer.result()
        if isinstance(reply, expect):
            return reply
        if isinstance(reply, Failed):
            raise error_for(reply.exit_status, reply.cause)
        raise MessageError(f"{stream} answered {type(message).__name__} with {type(reply).__name__}")

    async def consume(self, stream: str) -> AsyncIterator[Envelope]:
        """The messages of a stream with one reader, each deleted once the reader asks for more."""
        key = self.key(stream)
        read: Command = ("XREAD", "COUNT", _READ_COUNT, "BLOCK", BLOCK_MS, "STREAMS", key, "0")
        entries: list[Entry] = []
        while True:
            delete_read = [("XDEL", key, *(entry_id for entry_id, _ in entries))] if entries else []
            entries = entries_of((await self.connection.run(*delete_read, read))[-1])
            for envelope in self.unpack(stream, entries):
                yield envelope

    async def follow(self, stream: str, after: str = "0", pause: float = 0.0) -> AsyncIterator[Envelope]:
        """The messages of a stream with any number of readers, from the entry id `after` on.

        A `pause` between reads takes a busy stream in fewer round trips.
        """
        while True:
            read = ("XREAD", "COUNT", _FOLLOW_COUNT, "BLOCK", BLOCK_MS, "STREAMS", self.key(stream), after)
            entries = entries_of((await self.connection.run(read))[0])
            after = entries[-1][0].decode() if entries else after
            for envelope in self.unpack(stream, entries):
                yield envelope
            await asyncio.sleep(pause if len(entries) < _FOLLOW_COUNT else 0)

    async def history(self, stream: str, after: str = "0") -> list[Envelope]:
        """What a stream holds now."""
        (entries,) = await self.connection.run(("XRANGE", self.key(stream), after, "+"))
        return self.unpack(stream, entries)

    async def entry_id(self, seconds_ago: float = 0.0) -> str:
        """The id that an entry added `seconds_ago` would have, by Redis's own clock."""
        ((seconds, microseconds),) = await self.connection.run(("TIME",))
        return f"{int((seconds - seconds_ago) * 1000) + microseconds // 1000}-0"

    def unpack(self, stream: str, entries: Iterable[Entry]) -> list[Envelope]:
        """Decode stream entries. Those that hold no valid message are refused."""
        envelopes = []
        for entry_id, fields in entries:
            reply_to = fields.get(b"reply_to", b"").decode(errors="replace")
            call = fields.get(b"call", b"").decode(errors="replace")
            try:
                message = decode(fields.get(b"m", b""))
            except MessageError as error:
                self.refuse(f"{stream}: {error}")
            else:
                envelopes.append(Envelope(message, entry_id.decode(), reply_to or None, call or None))
        return envelopes

    def refuse(self, reason: str) -> None:
        """Count a message that cannot be used."""
        self.refused += 1
        if self.refused <= 20 or self.refused % 1000 == 0:
            warn(f"refused a message ({self.refused} so far): {reason:.300}", log)

    async def delete(self, *names: str) -> None:
        if names:
            await self.connection.run(("UNLINK", *map(self.key, names)))

    async def sweep(self, prefix: str = "") -> None:
        """Delete all of the job's keys whose names start with `prefix`."""

        async def delete_all(redis: Redis) -> None:
            if found := [key async for key in redis.scan_iter(self.key(prefix) + "*", count=10_000)]:
                await redis.unlink(*found)

        await self.connection.call(delete_all)

    async def identity(self) -> str:
        """A value that stays the same for as long as Redis keeps all of the job's state."""
        key = self.key(keys.BUS_ID)
        _, value = await self.connection.run(
            ("SET", key, secrets.token_hex(8), "NX", "EX", keys.TTL_SECONDS),
            ("GETEX", key, "EX", keys.TTL_SECONDS),
        )
        return digest(value.decode(), await self.connection.incarnation()) if value else await self.identity()

    async def _read_replies(self) -> None:
        async for envelope in self.consume(self._replies):
            answer = self._waiting.get(envelope.call or "")
            if answer and not answer.done():
                answer.set_result(envelope.message)


def entries_of(reply: Any) -> list[Entry]:
    """The entries in the reply to an XREAD or XREADGROUP of one stream."""
    return list(reply[0][1]) if reply else []
