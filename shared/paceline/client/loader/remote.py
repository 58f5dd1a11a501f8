"""`Loader.connect`: a guest's feed, on an event loop in a thread of its own, some batches ahead."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

from paceline.base.errors import PacelineError
from paceline.base.tasks import cancel, first
from paceline.base.values import Json
from paceline.bus.access import Access
from paceline.bus.bus import Bus
from paceline.bus.membership import Membership
from paceline.config.data import DataConfig, Split
from paceline.data.feed.feed import Feed, survey
from paceline.data.feed.fetch import BatchGone, Fetcher
from paceline.data.order.batch_cutter import Cut, RankShare
from paceline.data.pipeline import Stream, gather_rows
from paceline.data.rows import Rows
from paceline.wire.cursor import Cursor

T = TypeVar("T")
_Group = tuple[dict[int, Rows], list[Cut]]
"""Some batches, with the chunks that hold their rows."""

_GROUPS_AHEAD = 2


@dataclass(frozen=True)
class RemoteServices:
    """The loaders and tokenizers of one job. Its methods block, and work beside a running event loop."""

    access: Access
    config: DataConfig
    seed: int

    def request_listing(self, split: Split) -> Json:
        async def ask() -> AsyncGenerator[Json, None]:
            async with self._joined() as (bus, membership):
                listing = (await survey(bus, membership, self.config, self.seed, split, guest=True)).listing
            yield listing

        with closing(_in_thread(ask())) as answers:
            return next(answers)

    def stream(self, listing: Json, cursor: Cursor, shard: RankShare) -> Stream:
        with closing(_in_thread(self._groups(listing, cursor, shard))) as groups:
            for chunks, cuts in groups:
                yield from ((cut.cursor, gather_rows(chunks, cut)) for cut in cuts)

    async def _groups(self, listing: Json, cursor: Cursor, shard: RankShare) -> AsyncGenerator[_Group, None]:
        async with self._joined() as (bus, membership):
            fetcher = Fetcher(bus, self.config)
            while True:
                arguments = (bus, membership, self.config, self.seed, listing["split"], listing)
                with suppress(BatchGone):  # Redis lost the rows, so a new feed makes them again.
                    async with Feed(*arguments, cursor=cursor, shard=shard, guest=True) as feed:
                        chunks: dict[int, Rows] = {}
                        while cuts := await _ready_cuts(feed):
                            wanted = {part.chunk for cut in cuts for part in cut.parts}
                            new = sorted(wanted - chunks.keys())
                            fetched = await fetcher.fetch_rows(list(map(feed.ref_of, new)))
                            chunks.update(zip(new, fetched, strict=True))
                            chunks = {number: chunks[number] for number in wanted}
                            await feed.release(cuts[-1])
                            cursor = cuts[-1].cursor
                            yield dict(chunks), cuts

    @asynccontextmanager
    async def _joined(self) -> AsyncIterator[tuple[Bus, Membership]]:
        async with self.access.bus() as bus:
            membership = Membership()
            await membership.catch_up(bus)
            watching = asyncio.create_task(membership.watch(bus))
            try:
                yield bus, membership
            finally:
                await cancel(watching)


async def _ready_cuts(feed: Feed) -> list[Cut]:
    """The next batch and those that are ready behind it, up to about a chunk of them."""
    if (cut := await feed.next_cut()) is None:
        return []
    cuts = [cut]
    with suppress(PacelineError):  # The next call raises it, so that the batches before it are given first.
        while cuts[-1].spent == cut.spent and (more := feed.poll_cut()):
            cuts.append(more)
    return cuts


def _in_thread(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Run `items` a little ahead of their consumer. Closing the result cancels it and waits for that."""
    loop = asyncio.new_event_loop()
    ready: SimpleQueue[T | Exception] = SimpleQueue()
    room = asyncio.Semaphore(_GROUPS_AHEAD)
    stop = asyncio.Event()

    async def produce() -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    ready.put(item)
                    await room.acquire()
        except Exception as error:
            ready.put(error)
        await stop.wait()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(first(produce(), stop.wait()))

    thread = threading.Thread(target=run, name="paceline-loader", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), Exception):
            loop.call_soon_threadsafe(room.release)
            yield item
        raise item
    finally:
        loop.call_soon_threadsafe(stop.set)
        if thread is not threading.current_thread():  # The garbage collector may run in any thread.
            thread.join()
