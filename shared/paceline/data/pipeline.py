"""The whole pipeline in the calling thread, one chunk at a time."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.base_kind import Encoder
from paceline.data.chunk import Chunk
from paceline.data.kinds import kind_of
from paceline.data.order.batch_cutter import Cut
from paceline.data.order.lanes import AnyLanes, open_lanes
from paceline.data.order.plans import AnyPlan, make_plan
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Rows
from paceline.wire.cursor import Cursor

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


def cut_batches(
    lanes: AnyLanes, plan: AnyPlan, prepare: Callable[[Chunk], tuple[T, int, RecordCounts]]
) -> Generator[tuple[Cut, dict[int, T]], None, None]:
    """Each batch, with the chunks that it lies in. `prepare` also says how many rows a chunk has."""
    chunks: dict[int, T] = {}
    with closing(lanes):
        while True:
            while cut := plan.cut():
                yield cut, chunks
                chunks = {number: chunk for number, chunk in chunks.items() if number >= cut.spent}
            if plan.finished:
                return
            for task in plan.issue(window=1):
                chunk, after = lanes.read(task.epoch, task.lane, task.state)
                chunks[task.number], rows, counts = prepare(chunk)
                plan.on_read(task.number, after)
                plan.on_encoded(task.number, rows, counts)
            plan.issue(window=0)  # Notes the end of an epoch, if that chunk was its last.


def run_inline(config: DataConfig, seed: int, listing: Json, plan: AnyPlan) -> Stream:
    lanes, encoder = open_lanes(config, seed, listing), kind_of(config).encoder()

    def encode(chunk: Chunk) -> tuple[Rows, int, RecordCounts]:
        rows, counts = encode_chunk(encoder, chunk)
        return rows, len(rows), counts

    with closing(cut_batches(lanes, plan, encode)) as batches:
        yield from ((cut.cursor, gather_rows(chunks, cut)) for cut, chunks in batches)


def first_batch(config: DataConfig, seed: int, listing: Json) -> tuple[Cursor, Rows]:
    with closing(run_inline(config, seed, listing, make_plan(config, listing, epochs=1))) as batches:
        return next(batches)
