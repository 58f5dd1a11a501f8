"""What a feed keeps in Redis. All its keys start with its id, FEED, and all expire.

    FEED            string: the number of the first chunk that is still wanted
    FEED:listing    string: the listing, as msgpack
    FEED:inbox      stream: what loaders and tokenizers have to report
    FEED:rows:N     stream: the rows of chunk N, in pieces with the ids 1-0, 2-0, ... and the field `rows`
    FEED:end:N      string: in endless data, the count of records at which chunk N ends

A service writes only through scripts that first look at FEED. So a late one, say after a freeze, cannot
bring back the keys of a chunk that was released or of a feed that has closed.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgpack

from paceline.base.values import Json
from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.wire.codec import encode
from paceline.wire.messages.data import ChunkEncoded, ChunkFailed, ChunkRead

CHUNKS = "chunks"
"""The work queue from loaders to tokenizers, which all feeds share."""
CHUNKS_LIMIT = 16
JOB_FEEDS = "feed:"
GUEST_FEEDS = "guest:"
"""Feeds that are no part of the job, such as those of `Loader.connect`."""

_REPORT = """
local first = redis.call('GET', KEYS[1])
if not first or tonumber(ARGV[1]) < tonumber(first) then return 0 end
if #ARGV > 3 and redis.call('XLEN', KEYS[3]) ~= #ARGV - 3 then
    redis.call('UNLINK', KEYS[3])
    for i = 4, #ARGV do redis.call('XADD', KEYS[3], (i - 3) .. '-0', 'rows', ARGV[i]) end
    redis.call('EXPIRE', KEYS[3], ARGV[2])
end
redis.call('XADD', KEYS[2], '*', 'm', ARGV[3])
return redis.call('EXPIRE', KEYS[2], ARGV[2])
"""


class FeedStore:
    def __init__(self, bus: Bus, feed: str) -> None:
        self._bus = bus
        self._run = bus.connection.run
        self.feed = feed
        self.inbox = f"{feed}:inbox"
        self._key, self._inbox_key = bus.key(feed), bus.key(self.inbox)
        self._listing_key = bus.key(f"{feed}:listing")

    @property
    def is_guest(self) -> bool:
        return self.feed.startswith(GUEST_FEEDS)

    def rows_key(self, chunk: int) -> str:
        return self._bus.key(f"{self.feed}:rows:{chunk}")

    async def keep(self, listing: Json, first: int, chunks: Iterable[int]) -> None:
        """Create the feed's keys, or put off their expiry."""
        held = [self._listing_key, self._key, *map(self.rows_key, chunks)]
        alive = await self._run(*(("EXPIRE", key, keys.TTL_SECONDS) for key in held))
        if not all(alive[:2]):
            await self._run(
                ("SET", self._listing_key, msgpack.packb(listing), "EX", keys.TTL_SECONDS),
                ("SET", self._key, first, "EX", keys.TTL_SECONDS),
            )

    async def release(self, chunks: range) -> None:
        rows = [key for chunk in chunks for key in (self.rows_key(chunk), self._end_key(chunk))]
        await self._run(("SET", self._key, chunks.stop, "XX", "KEEPTTL"), ("UNLINK", *rows))

    async def delete(self, chunks: Iterable[int]) -> None:
        """`chunks` are all that were asked for and not released."""
        names = self._key, self._listing_key, self._inbox_key, *map(self.rows_key, chunks)
        await self._run(("UNLINK", *names))

    async def agree_on_end(self, chunk: int, records: int) -> int:
        """Two loaders may find a stream at different lengths. The first to say so decides."""
        (before,) = await self._run(
            ("SET", self._end_key(chunk), records, "NX", "GET", "EX", keys.TTL_SECONDS)
        )
        return records if before is None else int(before)

    def _end_key(self, chunk: int) -> str:
        return self._bus.key(f"{self.feed}:end:{chunk}")

    async def wants(self, chunk: int | None = None) -> bool:
        """Whether the feed is open and, given a chunk, has not released it."""
        (first,) = await self._run(("GET", self._key))
        return first is not None and (chunk is None or chunk >= int(first))

    async def listing(self) -> Json | None:
        (packed,) = await self._run(("GET", self._listing_key))
        listing: Any = packed and msgpack.unpackb(packed)
        return listing if isinstance(listing, dict) else None

    async def report(
        self, message: ChunkRead | ChunkEncoded | ChunkFailed, pieces: Sequence[bytes] = ()
    ) -> None:
        """Store any pieces of rows and tell the feed, in one step, if it still wants the chunk."""
        names = (self._key, self._inbox_key, self.rows_key(message.number))
        arguments = message.number, keys.TTL_SECONDS, encode(message), *pieces
        await self._run(("EVAL", _REPORT, 3, *names, *arguments))
