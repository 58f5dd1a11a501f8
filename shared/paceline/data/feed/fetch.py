"""Collects a batch's rows from Redis, reading only the pieces that hold them."""

from collections.abc import Sequence

from paceline.bus.bus import Bus
from paceline.config.data import DataConfig
from paceline.data.feed.store import FeedStore
from paceline.data.kinds import kind_of
from paceline.data.rows import NumpyBatch, Rows
from paceline.wire.messages.data import BatchRef, RowRange


class BatchGone(Exception):
    """The rows are no longer in Redis: their batch was released, their feed closed, or Redis lost them."""


class Fetcher:
    def __init__(self, bus: Bus, config: DataConfig) -> None:
        self._bus = bus
        self._kind = kind_of(config)

    async def fetch_parts(self, refs: Sequence[BatchRef], most_rows: int | None) -> list[list[NumpyBatch]]:
        """Consecutive batches, each in parts of at most so many rows."""
        batches = await self.fetch_rows(refs)
        return [list(map(self._kind.collate, rows.in_parts(most_rows))) for rows in batches]

    async def fetch_rows(self, refs: Sequence[BatchRef]) -> list[Rows]:
        """The narrow rows of consecutive batches of one feed, in one round trip."""
        if not refs:
            return []
        parts = [part for ref in refs for part in ref.ranges]
        firsts = {part.chunk: part for part in reversed(parts)}
        lasts = {part.chunk: part for part in parts}
        wanted = {chunk: _pieces(firsts[chunk], last) for chunk, last in lasts.items()}
        store = FeedStore(self._bus, refs[0].feed)
        reads = [("XRANGE", store.rows_key(at), each.start + 1, each.stop) for at, each in wanted.items()]
        replies = await self._bus.connection.run(*reads)
        fetched = {}
        for (chunk, pieces), entries in zip(wanted.items(), replies, strict=True):
            if len(entries) != len(pieces):
                raise BatchGone(f"chunk {chunk} of {store.feed} is no longer in Redis")
            rows = Rows.join([Rows.unpack(fields[b"rows"]) for _, fields in entries])
            fetched[chunk] = pieces.start * lasts[chunk].piece_rows, rows

        def rows_of(part: RowRange) -> Rows:
            first, rows = fetched[part.chunk]
            return rows.between(part.start - first, part.stop - first)

        return [Rows.join(list(map(rows_of, ref.ranges))) for ref in refs]


def _pieces(first: RowRange, last: RowRange) -> range:
    return range(first.start // first.piece_rows, (last.stop - 1) // last.piece_rows + 1)
