"""A bounded queue that any number of workers share: a Redis stream with a consumer group.

A worker keeps its claim on an entry fresh while it works, however long that takes. An entry whose claim
has expired goes to another worker. An entry is deleted once done, so the stream's length is the backlog.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from redis.exceptions import ResponseError

from paceline.base.tasks import at_most
from paceline.bus import keys
from paceline.bus.bus import BLOCK_MS, Bus, Entry, Envelope, entries_of
from paceline.wire.message import Message

GROUP = "workers"
CLAIM_EXPIRY_MS = 2000
_ROOM_POLL_SECONDS = 0.02

_CLAIM = "redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, ARGV[3], 'IDLE', ARGV[4], 'JUSTID')"


class WorkQueue:
    def __init__(self, bus: Bus, name: str, limit: int) -> None:
        self._bus = bus
        self._run = bus.connection.run
        self._name = name
        self._key = bus.key(name)
        self._limit = limit

    async def backlog(self) -> int:
        return int((await self._run(("XLEN", self._key)))[0])

    async def put(self, message: Message) -> None:
        """Add work, waiting while the queue is full.

        Each producer may pass the limit by one: a script that checks and adds is slow with large messages.
        """
        while await self.backlog() >= self._limit:
            await asyncio.sleep(_ROOM_POLL_SECONDS)
        await self._bus.send(self._name, message)

    @asynccontextmanager
    async def take(self, worker: str) -> AsyncIterator[Envelope]:
        """Wait for work. It is done when the block ends, and handed back if the block raises.

        Each task that takes work needs a `worker` name of its own.
        """
        envelope = await self._next(worker)
        renewal = asyncio.create_task(self._renew_claim(worker, envelope.id))
        try:
            yield envelope
        except BaseException:
            renewal.cancel()
            async with at_most(1):
                await self._claim(worker, envelope.id, idle_ms=CLAIM_EXPIRY_MS)
            raise
        renewal.cancel()
        await self._finish(envelope.id)

    async def _next(self, worker: str) -> Envelope:
        while True:
            try:
                entries = await self._read(worker)
            except ResponseError as error:
                if not any(word in str(error) for word in ("NOGROUP", "UNBLOCKED", "no such key")):
                    raise
                await self._create()
                continue
            if envelopes := self._bus.unpack(self._name, entries):
                return envelopes[0]
            for entry_id, _ in entries:
                await self._finish(entry_id.decode())

    async def _read(self, worker: str) -> list[Entry]:
        """An expired entry if there is one, which covers those whose delivery was lost, or else a new one."""
        cursor = b"0-0"
        while True:
            claim = ("XAUTOCLAIM", self._key, GROUP, worker, CLAIM_EXPIRY_MS, cursor, "COUNT", 1)
            ((cursor, expired, *_),) = await self._run(claim)
            if expired:
                return list(expired)
            if cursor == b"0-0":
                break
        read = ("XREADGROUP", "GROUP", GROUP, worker, "COUNT", 1, "BLOCK", BLOCK_MS, "STREAMS", self._key)
        return entries_of((await self._run((*read, ">")))[0])

    async def _create(self) -> None:
        create = ("XGROUP", "CREATE", self._key, GROUP, "0", "MKSTREAM")
        try:
            await self._run(create, ("EXPIRE", self._key, keys.TTL_SECONDS))
        except ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

    async def _renew_claim(self, worker: str, entry_id: str) -> None:
        while True:
            await asyncio.sleep(CLAIM_EXPIRY_MS / 4000)
            await self._claim(worker, entry_id, idle_ms=0)

    async def _claim(self, worker: str, entry_id: str, idle_ms: int) -> None:
        with suppress(ResponseError):  # The queue is gone, and the claim with it.
            await self._run(("EVAL", _CLAIM, 1, self._key, GROUP, worker, entry_id, idle_ms))

    async def _finish(self, entry_id: str) -> None:
        await self._run(("XACK", self._key, GROUP, entry_id), ("XDEL", self._key, entry_id))
