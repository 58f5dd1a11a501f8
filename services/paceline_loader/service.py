"""The loader service: reads the chunks that feeds ask for, and queues them for the tokenizers.

It keeps nothing that matters. Open files and recent chunks are caches, bounded in size and dropped when
their feed closes, so any loader can take over any lane at any moment.
"""

import asyncio
import logging
from collections import OrderedDict
from functools import partial

from paceline.base.errors import InputError, MessageError
from paceline.base.tasks import first
from paceline.base.worker_thread import WorkerThread
from paceline.bus.bus import Envelope
from paceline.bus.queue import WorkQueue
from paceline.config.data import DataConfig, Split
from paceline.data.chunk import Chunk
from paceline.data.feed.serving import SettingsCheck, chunk_failure, failure, outcome, reply
from paceline.data.feed.store import CHUNKS, CHUNKS_LIMIT, FeedStore
from paceline.data.listing.change_detection import with_contents
from paceline.data.listing.list_files import check_unchanged, list_files
from paceline.data.listing.reading_rules import check_rules
from paceline.data.order.lanes import AnyLanes, open_lanes
from paceline.data.stream.lane import StreamLane
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.wire.codec import encode
from paceline.wire.cursor import LaneState
from paceline.wire.messages.data import (
    ChunkRead,
    EncodeChunk,
    ReadChunk,
    ReadRecords,
    Records,
    Survey,
    Surveyed,
)

log = logging.getLogger(__name__)

_MOST_FEEDS = 32
_RECENT_BYTES = 16 << 20
_FORGET_SECONDS = 5.0


class LoaderService:
    def __init__(self, service: Service, config: DataConfig, seed: int) -> None:
        self._service, self._bus = service, service.bus
        self._config, self._seed = config, seed
        self._settings = SettingsCheck("loader", config.fingerprint(seed))
        self._queue = WorkQueue(self._bus, CHUNKS, CHUNKS_LIMIT)
        self._thread = WorkerThread("read")  # The only one that touches a `Lanes`.
        self._feeds: OrderedDict[str, AnyLanes] = OrderedDict()
        self._recent: OrderedDict[tuple[str, int], tuple[bytes, LaneState | None]] = OrderedDict()
        """Reading a chunk again can mean decompressing its files from their starts."""
        self._outbox: asyncio.Queue[tuple[ReadChunk, bytes, LaneState | None]] = asyncio.Queue(1)
        self._awaited: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._direct_readers: dict[Split, AnyLanes] = {}
        self._listing_thread = WorkerThread("list")
        self._waiting: dict[bytes, dict[object, Envelope]] = {}
        """Who waits for each survey. A slow request is sent again, and many ranks send the same."""
        self._surveys: asyncio.Queue[Survey] = asyncio.Queue()

    async def run(self) -> None:
        self._service.ready()
        await first(self._serve(), self._queue_chunks(), self._answer_surveys(), self._forget_closed_feeds())

    async def _serve(self) -> None:
        async for delivery in self._service.inbox():
            match delivery.message:
                case ReadChunk() as request:
                    await self._read_chunk(request)
                case Survey() as request:
                    if encode(request) not in self._waiting:
                        self._surveys.put_nowait(request)
                    self._waiting.setdefault(encode(request), {})[delivery.reply_to, delivery.call] = delivery
                case ReadRecords() as request:
                    answer = await outcome(self._thread.run(self._read_records, request))
                    await reply(self._bus, delivery, answer)
                case _:
                    self._service.refuse(delivery)

    async def _read_chunk(self, request: ReadChunk) -> None:
        store = FeedStore(self._bus, request.feed)
        if not await self._settings.admits(store, request):
            return
        try:
            if (result := self._recent.get((request.feed, request.number))) is None:
                if (lanes := await self._lanes_of(store)) is None:
                    return
                if isinstance(lanes, StreamLane):
                    if (key := (request.feed, request.number)) not in self._awaited:
                        self._awaited[key] = asyncio.create_task(self._await_chunk(store, lanes, request))
                    return
                result = await self._thread.run(_read_packed, lanes, request)
                self._remember(request, result)
        except Exception as error:
            await store.report(chunk_failure(request.number, error))
        else:
            await self._outbox.put((request, *result))

    async def _await_chunk(self, store: FeedStore, lane: StreamLane, request: ReadChunk) -> None:
        """Beside other requests, since its records may be long in coming."""
        try:
            state = request.state
            while result := await self._await_records(store, lane, state):
                chunk, after = result
                if (end := await store.agree_on_end(request.number, after["records"])) == after["records"]:
                    self._remember(request, (packed := chunk.pack(), after))
                    return await self._outbox.put((request, packed, after))
                state = state | {"until": end, "is_fixed": True}
        except Exception as error:
            await store.report(chunk_failure(request.number, error))
        finally:
            del self._awaited[request.feed, request.number]
        return None

    async def _await_records(
        self, store: FeedStore, lane: StreamLane, state: LaneState
    ) -> tuple[Chunk, LaneState] | None:
        reading = lane.reading(state)
        while self._feeds.get(store.feed) is lane:
            if not isinstance(result := await self._thread.run(reading.__next__), float):
                return result
            await asyncio.sleep(result)
        return None

    async def _queue_chunks(self) -> None:
        """Queue each chunk for the tokenizers, while the next one is being read."""
        while True:
            request, chunk, after = await self._outbox.get()
            store, number = FeedStore(self._bus, request.feed), request.number
            which = request.model_dump(include={"feed", "fingerprint", "number"})
            pin = self._feeds[store.feed].listing["pin"] if store.feed in self._feeds else None
            try:
                await self._queue.put(EncodeChunk(**which, chunk=chunk, pin=pin))
            except MessageError as error:
                await store.report(chunk_failure(number, InputError(f"{error}; lower buffer_size")))
            else:
                await store.report(ChunkRead(number=number, after=after))

    async def _lanes_of(self, store: FeedStore) -> AnyLanes | None:
        if store.feed not in self._feeds:
            if (listing := await store.listing()) is None:
                return None
            self._feeds[store.feed] = await self._thread.run(open_lanes, self._config, self._seed, listing)
            log.debug("reading the %s data for %s", listing["split"], store.feed)
        self._feeds.move_to_end(store.feed)
        lanes = self._feeds[store.feed]
        if len(self._feeds) > _MOST_FEEDS:
            await self._forget(next(iter(self._feeds)))
        return lanes

    def _remember(self, request: ReadChunk, result: tuple[bytes, LaneState | None]) -> None:
        self._recent[request.feed, request.number] = result
        while len(self._recent) > 1 and (
            len(self._recent) > 2 * CHUNKS_LIMIT
            or sum(len(c) for c, _ in self._recent.values()) > _RECENT_BYTES
        ):
            self._recent.popitem(last=False)

    async def _forget(self, feed: str) -> None:
        self._recent = OrderedDict(item for item in self._recent.items() if item[0][0] != feed)
        if lanes := self._feeds.pop(feed, None):
            await self._thread.run(lanes.close)

    async def _forget_closed_feeds(self) -> None:
        while True:
            await asyncio.sleep(_FORGET_SECONDS)
            for feed in list(self._feeds):
                if not await FeedStore(self._bus, feed).wants():
                    await self._forget(feed)

    async def _answer_surveys(self) -> None:
        """Beside the reading of chunks, which a long survey must not hold up."""
        while request := await self._surveys.get():
            refusal = self._settings.refusal(request.fingerprint, guest=request.guest)
            listed = partial(self._listing_thread.run, self._list_files, request)
            answer = failure(refusal) if refusal else await outcome(listed())
            for delivery in self._waiting.pop(encode(request)).values():
                await reply(self._bus, delivery, answer)

    def _list_files(self, request: Survey) -> Surveyed:
        if request.guest:
            return Surveyed(listing=list_files(self._config, request.split))
        if request.pinned:
            check_unchanged(request.pinned, self._config)
            check_rules(self._config, request.pinned)
        listing = request.pinned or with_contents(list_files(self._config, request.split))
        if not (listing["pin"] and request.split == "train"):
            return Surveyed(listing=listing)
        from paceline.data.text.vocabulary import load_vocabulary

        return Surveyed(listing=listing, tokenizer=load_vocabulary(self._config.tokenizer).files())

    def _read_records(self, request: ReadRecords) -> Records:
        if request.split not in self._direct_readers:
            listing = list_files(self._config, request.split)
            self._direct_readers[request.split] = open_lanes(self._config, self._seed, listing)
        lanes = self._direct_readers[request.split]
        chunk, after = lanes.read(request.epoch, request.lane, request.state)
        counts = chunk.counts.to_json()
        return Records(records=chunk.records, after=after, lanes=lanes.listing["lanes"], tally=counts)


def _read_packed(lanes: AnyLanes, request: ReadChunk) -> tuple[bytes, LaneState | None]:
    with span("read"):
        chunk, after = lanes.read(request.epoch, request.lane, request.state)
        return chunk.pack(), after
