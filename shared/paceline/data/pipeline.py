"""The whole pipeline in the calling thread, one chunk at a time."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.base_kind import Encoder
from paceline.data.chunk import Chunk
from paceline.data.kinds import kind_of
from paceline.data.order.batch_cutter import Cut
from paceline.data.order.lanes import AnyLanes, open_lanes
from paceline.data.order.plan import ChunkTask
from paceline.data.order.plan_selection import AnyPlan, make_plan
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Rows
from paceline.wire.cursor import Cursor, LaneState

T = TypeVar("T")
Stream = Generator[tuple[Cursor, Rows], None, None]
"""Each batch's rows, with the cursor after it."""


def encode_chunk(encoder: Encoder, chunk: Chunk) -> tuple[Rows, RecordCounts]:
    """The rows of a chunk, with the counts of both reading and encoding it."""
    rows, counts = encoder.encode(chunk)
    return rows, chunk.counts + counts


def gather_rows(chunks: dict[int, Rows], cut: Cut) -> Rows:
    """The rows of a batch. Drops the chunks that no later batch needs."""
    rows = Rows.join([chunks[part.chunk].between(part.start, part.stop) for part in cut.parts])
    for number in [number for number in chunks if number < cut.spent]:
        del chunks[number]
    return rows


class MadeChunk(NamedTuple, Generic[T]):
    content: T
    rows: int
    counts: RecordCounts
    after: LaneState | None
    """Its lane's next state."""


class ChunkMaker:
    """Reads and encodes. Not thread-safe."""

    def __init__(self, config: DataConfig, seed: int, listing: Json) -> None:
        self._config, self.lanes = config, open_lanes(config, seed, listing)

    @cached_property
    def encoder(self) -> Encoder:
        return kind_of(self._config).encoder()

    def make(self, task: ChunkTask) -> MadeChunk[Rows]:
        chunk, after = self.lanes.read(task.epoch, task.lane, task.state)
        rows, counts = encode_chunk(self.encoder, chunk)
        return MadeChunk(rows, len(rows), counts, after)

    def close(self) -> None:
        self.lanes.close()


def cut_made_chunks(
    plan: AnyPlan, make: Callable[[ChunkTask], MadeChunk[T]]
) -> Iterator[tuple[Cut, dict[int, T]]]:
    """Each batch, with the chunks that it lies in."""
    chunks: dict[int, T] = {}
    while True:
        while cut := plan.cut():
            yield cut, chunks
            chunks = {number: chunk for number, chunk in chunks.items() if number >= cut.spent}
        if plan.finished:
            return
        for task in plan.issue(window=1):
            chunks[task.number], rows, counts, after = make(task)
            plan.on_read(task.number, after)
            plan.on_encoded(task.number, rows, counts)
        plan.issue(window=0)  # Notes the end of an epoch, if that chunk was its last.


def cut_batches(
    lanes: AnyLanes, plan: AnyPlan, prepare: Callable[[Chunk], tuple[T, int, RecordCounts]]
) -> Generator[tuple[Cut, dict[int, T]], None, None]:
    """With something else than rows for each chunk. `prepare` also says how many rows it has."""

    def make(task: ChunkTask) -> MadeChunk[T]:
        chunk, after = lanes.read(task.epoch, task.lane, task.state)
        return MadeChunk(*prepare(chunk), after)

    with closing(lanes):
        yield from cut_made_chunks(plan, make)


def run_maker(maker: ChunkMaker, plan: AnyPlan) -> Stream:
    with closing(maker):
        yield from (
            (cut.cursor, gather_rows(chunks, cut)) for cut, chunks in cut_made_chunks(plan, maker.make)
        )


def run_inline(config: DataConfig, seed: int, listing: Json, plan: AnyPlan) -> Stream:
    return run_maker(ChunkMaker(config, seed, listing), plan)


def first_batch(config: DataConfig, seed: int, listing: Json) -> tuple[Cursor, Rows]:
    with closing(run_inline(config, seed, listing, make_plan(config, listing, epochs=1))) as batches:
        return next(batches)
