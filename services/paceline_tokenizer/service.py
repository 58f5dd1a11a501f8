"""The tokenizer service: takes chunks from the shared queue, and stores their rows for the trainers.

Encoding is a pure function of the chunk, so it does not matter which tokenizer takes one, or how many do.
"""

from paceline.base.errors import InputError
from paceline.base.tasks import first
from paceline.base.worker_thread import WorkerThread
from paceline.bus.bus import Envelope
from paceline.bus.queue import WorkQueue
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.feed.serving import SettingsCheck, chunk_failure, outcome, reply
from paceline.data.feed.store import CHUNKS, CHUNKS_LIMIT, FeedStore
from paceline.data.kinds import kind_of
from paceline.data.pipeline import encode_chunk
from paceline.data.text.vocabulary import fits_pin
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.wire.array import Array
from paceline.wire.messages.data import ChunkEncoded, EncodeChunk, Encoded, EncodeRecords

_PIECE_BYTES = 64 << 10
_TAKERS = 2  # One talks to Redis while the other's chunk is being encoded.


class TokenizerService:
    def __init__(self, service: Service, config: DataConfig, seed: int) -> None:
        self._service, self._bus = service, service.bus
        self._settings = SettingsCheck("tokenizer", config.fingerprint(seed))
        self._kind = kind_of(config)
        self._queue = WorkQueue(self._bus, CHUNKS, CHUNKS_LIMIT)
        self._thread = WorkerThread("encode")

    async def run(self) -> None:
        self._encoder = await self._thread.run(self._kind.encoder)
        self._pin = await self._thread.run(self._kind.pin)
        self._service.ready()
        await first(self._read_inbox(), *map(self._take_work, range(_TAKERS)))

    async def _read_inbox(self) -> None:
        async for delivery in self._service.inbox():
            await self._handle(delivery)

    async def _take_work(self, taker: int) -> None:
        while True:
            async with self._queue.take(f"{self._service.member}/{taker}") as delivery:
                await self._handle(delivery)

    async def _handle(self, delivery: Envelope) -> None:
        match delivery.message:
            case EncodeChunk() as request:
                await self._store_rows(request)
            case EncodeRecords() as request:
                answer = await outcome(self._thread.run(self._encode_records, request))
                await reply(self._bus, delivery, answer)
            case _:
                self._service.refuse(delivery)

    async def _store_rows(self, request: EncodeChunk) -> None:
        store = FeedStore(self._bus, request.feed)
        if not await self._settings.admits(store, request):
            return
        try:
            report, pieces = await self._thread.run(self._encode_chunk, request)
        except Exception as error:
            await store.report(chunk_failure(request.number, error))
        else:
            await store.report(report, pieces)

    def _encode_chunk(self, request: EncodeChunk) -> tuple[ChunkEncoded, list[bytes]]:
        if request.pin and self._pin and not fits_pin(self._pin["digest"], request.pin["digest"]):
            raise InputError(
                f"the tokenizer {self._pin['tokenizer']} has changed since this run started. Restore it."
            )
        with span("encode"):
            rows, counts = encode_chunk(self._encoder, Chunk.unpack(request.chunk))
            step = max(_PIECE_BYTES // rows.widest_row_bytes(), 1)
            pieces = [rows.between(start, start + step).pack() for start in range(0, len(rows), step)]
        report = ChunkEncoded(number=request.number, rows=len(rows), piece_rows=step, tally=counts.to_json())
        return report, pieces

    def _encode_records(self, request: EncodeRecords) -> Encoded:
        rows, counts = self._encoder.encode(Chunk(request.records, request.seed))
        arrays = {name: Array.from_numpy(array) for name, array in self._kind.collate(rows).items()}
        return Encoded(arrays=arrays, tally=counts.to_json())
