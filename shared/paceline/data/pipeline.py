"""The whole pipeline in the calling thread, one chunk at a time."""

from collections.abc import Generator

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.kinds import Encoder, kind_of
from paceline.data.order.batch_cutter import Cut
from paceline.data.order.lanes import Lanes
from paceline.data.order.plan import Plan
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Rows
from paceline.wire.cursor import Cursor

Stream = Generator[tuple[Cursor, Rows], None, None]
"""Each batch's rows, with the cursor after it."""


def encode_chunk(encoder: Encoder, chunk: Chunk) -> tuple[Rows, RecordCounts]:
    """The rows of a chunk, with the tally of both reading and encoding it."""
    rows, tally = encoder.encode(chunk)
    return rows, chunk.tally + tally


def gather_rows(chunks: dict[int, Rows], cut: Cut) -> Rows:
    """The rows of a batch. Drops the chunks that no later batch needs."""
    rows = Rows.join([chunks[part.chunk].between(part.start, part.stop) for part in cut.parts])
    for number in [number for number in chunks if number < cut.spent]:
        del chunks[number]
    return rows


def run_inline(config: DataConfig, seed: int, listing: Json, plan: Plan) -> Stream:
    lanes, encoder = Lanes(config, seed, listing), kind_of(config).encoder()
    chunks: dict[int, Rows] = {}
    try:
        while True:
            while cut := plan.cut():
                yield cut.cursor, gather_rows(chunks, cut)
            if plan.finished:
                return
            for task in plan.issue(window=1):
                chunk, after = lanes.read(task.epoch, task.lane, task.state)
                chunks[task.number], tally = encode_chunk(encoder, chunk)
                plan.on_read(task.number, after)
                plan.on_encoded(task.number, len(chunks[task.number]), tally)
            plan.issue(window=0)  # Notes the end of an epoch, if that chunk was its last.
    finally:
        lanes.close()
