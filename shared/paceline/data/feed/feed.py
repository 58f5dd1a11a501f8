"""A feed: the batches of one split, in order, made by whichever loaders and tokenizers are alive.

This is the I/O around two state machines: `Plan` knows what to read and how to cut it, and `ChunkLeases` whom
to ask. The batches depend on neither the services nor the fate of any message. Read-ahead is bounded, so
a feed whose batches nobody takes stops reading.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from paceline.base.errors import InputError, error_for
from paceline.base.events import warn
from paceline.base.slow_wait_warning import warning_if_slow
from paceline.base.tasks import at_most, cancel, first
from paceline.base.values import Json
from paceline.bus.bus import Bus
from paceline.bus.membership import MemberGone, Membership
from paceline.config.data import DataConfig, Split
from paceline.data.feed.batch_info import BatchInfo
from paceline.data.feed.chunk_leases import ChunkLeases
from paceline.data.feed.store import GUEST_FEEDS, JOB_FEEDS, FeedStore
from paceline.data.order.batch_cutter import ChunkRows, Cut, RankShare
from paceline.data.order.cursor import counts_at
from paceline.data.order.plan_selection import make_plan
from paceline.data.record_counts import RecordCounts
from paceline.wire.cursor import Counts, Cursor
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.data import (
    BatchRef,
    ChunkEncoded,
    ChunkFailed,
    ChunkRead,
    ReadChunk,
    RowRange,
    Survey,
    Surveyed,
)

_TICK_SECONDS = 0.1
_IDLE_SECONDS = 1.0
_KEEP_SECONDS = 2.0
_WARN_SECONDS = 10.0
_CLOSING_SECONDS = 2.0
_MOST_AHEAD = 32


async def survey(
    bus: Bus,
    membership: Membership,
    config: DataConfig,
    seed: int,
    split: Split,
    *,
    guest: bool = False,
    pinned: Json | None = None,
) -> Surveyed:
    """A split's listing, from any live loader."""
    request = Survey(split=split, fingerprint=config.fingerprint(seed), guest=guest, pinned=pinned)
    while True:
        loader = (await membership.wait_for("loader", warns=guest))[0]
        with suppress(MemberGone), warning_if_slow(f"{loader} to look through the {split} data"):
            return await membership.while_live(loader, bus.request(loader, request, Surveyed))


async def sweep_feeds(bus: Bus) -> None:
    """Delete what the job's earlier feeds left behind. Guests' feeds stay."""
    await bus.sweep(JOB_FEEDS)


class Feed:
    def __init__(
        self,
        bus: Bus,
        membership: Membership,
        config: DataConfig,
        seed: int,
        split: Split,
        listing: Json,
        *,
        cursor: Cursor | None = None,
        epochs: int | None = None,
        shard: RankShare | None = None,
        batches_per_step: int | None = None,
        cuts: Sequence[int] = (),
        guest: bool = False,
    ) -> None:
        """`epochs` counts from the start of the run, not from `cursor`. The caller updates `membership`."""
        if listing["split"] != split:
            raise InputError(f"a listing of the {listing['split']} data cannot feed the {split} split")
        self._bus, self._membership, self._split, self._listing = bus, membership, split, listing
        self._fingerprint = config.fingerprint(seed)
        self._store = FeedStore(bus, (GUEST_FEEDS if guest else JOB_FEEDS) + secrets.token_hex(6))
        self._plan = make_plan(
            config, listing, cursor, epochs=epochs, shard=shard, batches_per_step=batches_per_step, cuts=cuts
        )
        self._leases = ChunkLeases(listing["lanes"], secrets.randbelow(1 << 16))
        self._held = range(0)  # The chunks that were asked for and are not yet released.
        self._encoded: dict[int, ChunkEncoded] = {}
        self._spent = 0
        self._counts: Counts | None = None
        self._report: Json = {}
        self._work = asyncio.Event()
        self._progress = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self._store.keep(self._listing, 0, ())
        self._running = asyncio.create_task(first(self._ask(), self._listen(), self._keep()))
        self._running.add_done_callback(lambda _: self._progress.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self._running)
        async with at_most(_CLOSING_SECONDS):  # If Redis is away, the keys are gone or will expire.
            await self._store.delete(self._held)

    @property
    def ready(self) -> int:
        """How many chunks are encoded and not yet released."""
        return len(self._encoded)

    async def next(self) -> BatchInfo | None:
        """The next batch, or None after the last epoch. Cancelling the wait loses nothing."""
        cut = await self.next_cut()
        return self._batch_info(cut) if cut else None

    async def next_cut(self) -> Cut | None:
        """Like `next`, for a caller who fetches whole chunks, by `ref_of`."""
        while (cut := self.poll_cut()) is None and not self._plan.finished:
            if self._running.done():
                self._running.result()
            self._progress.clear()
            try:
                async with asyncio.timeout(_WARN_SECONDS):
                    await self._progress.wait()
            except TimeoutError:
                if "start" in self._listing and all(self._working()):
                    continue
                split, (loaders, tokenizers) = self._split, map(len, self._working())
                warn(f"waiting for {split} data, with {loaders} loaders and {tokenizers} tokenizers ready")
        return cut

    def poll_cut(self) -> Cut | None:
        """The next batch, if its rows are there already."""
        cut = self._plan.cut()
        if cut is None or cut.spent != self._spent:
            self._issue()
        if cut := cut or self._plan.cut():
            self._spent = cut.spent
        return cut

    async def release(self, batch: BatchInfo | Cut) -> None:
        """This batch and all earlier ones are finished, so their rows may go."""
        if spent := range(self._held.start, batch.spent):
            await self._store.release(spent)
            self._held = range(max(self._held.start, spent.stop), self._held.stop)
            for number in spent:
                self._encoded.pop(number, None)

    def ref_of(self, chunk: int) -> BatchRef:
        """Where all the rows of a chunk lie."""
        return self._ref([ChunkRows(chunk, 0, self._encoded[chunk].rows)])

    def _ref(self, parts: list[ChunkRows]) -> BatchRef:
        ranges = tuple(
            RowRange(chunk=chunk, start=start, stop=stop, piece_rows=self._encoded[chunk].piece_rows)
            for chunk, start, stop in parts
        )
        return BatchRef(feed=self._store.feed, ranges=ranges)

    def _batch_info(self, cut: Cut) -> BatchInfo:
        if cut.cursor["tally"] != self._counts:
            self._counts, self._report = cut.cursor["tally"], counts_at(cut.cursor).report()
        ref = self._ref(cut.parts)
        skipped = cut.cursor["tally"]["skipped"]
        return BatchInfo(
            ref,
            cut.epoch,
            cut.rows,
            cut.cursor,
            skipped,
            self._report,
            cut.spent,
            cut.ends_step,
            self._figures(cut),
        )

    def _figures(self, cut: Cut) -> Json:
        if "start" not in self._listing:
            return {}
        state = cut.cursor["lanes"][0] or {}
        lag = {"seconds_behind": round(max(time.time() - at, 0), 3)} if (at := state.get("arrived")) else {}
        return {"records": state.get("records", 0)} | lag

    def _working(self) -> tuple[Sequence[str], Sequence[str]]:
        return self._membership.working("loader"), self._membership.working("tokenizer")

    def _issue(self) -> None:
        replicas = sum(map(len, self._working()))
        for task in self._plan.issue(min(2 + 2 * replicas, _MOST_AHEAD)):
            self._leases.add(task)
            self._held = range(self._held.start, task.number + 1)
            self._work.set()

    async def _ask(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            self._issue()
            self._work.clear()
            due = self._leases.due(clock(), *self._working())
            asked = partial(ReadChunk, feed=self._store.feed, fingerprint=self._fingerprint)
            await self._bus.send_all(Outgoing(loader, asked(**vars(task))) for loader, task in due)
            async with at_most(_TICK_SECONDS if self._leases.is_waiting else _IDLE_SECONDS):
                await self._work.wait()

    async def _listen(self) -> None:
        async for delivery in self._bus.consume(self._store.inbox):
            self._take(delivery.message)
            self._issue()
            self._progress.set()

    def _take(self, message: Message) -> None:
        match message:
            case ChunkRead(number=number):
                self._plan.on_read(number, message.after)
                self._leases.answered(number, read=True)
            case ChunkEncoded(number=number) if RecordCounts.fits(message.tally):
                if number in self._held:
                    self._encoded[number] = message
                self._plan.on_encoded(number, message.rows, RecordCounts(**message.tally))
                self._leases.answered(number, encoded=True)
            case ChunkFailed(number=number):
                self._plan.on_failed(number, error_for(message.exit_status, message.cause))
                self._leases.answered(number, read=True, encoded=True)
            case _:
                self._bus.refuse(f"a feed has no use for this {type(message).__name__}")

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(_KEEP_SECONDS)
            await self._store.keep(self._listing, self._held.start, self._held)
