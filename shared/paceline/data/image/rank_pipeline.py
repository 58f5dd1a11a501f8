"""The pipeline for one rank of several: it reads every picture, but decodes only those of its own batches.

Each record is one row, so the cutter can place the batches before anything is decoded. Decoding then runs
a batch at a time, on threads, since Pillow works outside the GIL. The batches equal those of `run_inline`.
So do the cursors, but for their counts, which lack the pictures that fail only in decoding. One rank alone
comes to know of each, and a cursor must be the same on all, so those are counted apart.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from paceline.base.errors import PacelineError
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.image.encoder import ImageEncoder
from paceline.data.order.lanes import Lanes
from paceline.data.order.plan_selection import AnyPlan
from paceline.data.pipeline import Stream, cut_batches
from paceline.data.record_counts import RecordCounts, report_faults
from paceline.data.rows import Rows
from paceline.wire.cursor import Cursor

_Parts = list[tuple[Chunk, int, int]]
_Batches = Iterator[tuple[Cursor, _Parts]]
_Decoded = Generator[tuple[Cursor, tuple[Rows, RecordCounts]], None, None]


def run_for_rank(
    config: DataConfig, lanes: Lanes, plan: AnyPlan, workers: int, ahead: int, skipped: list[RecordCounts]
) -> Stream:
    """With `workers`, that many threads decode, and keep up to `ahead` batches each in hand.

    As a batch is given, the counts of any pictures of it that failed in decoding are added to `skipped`.
    """
    with closing(cut_batches(lanes, plan, lambda chunk: (chunk, len(chunk.records), chunk.counts))) as cuts:
        batches = ((cut.cursor, [(chunks[n], a, b) for n, a, b in cut.parts]) for cut, chunks in cuts)
        if workers:
            decoded = _decode_ahead(config, batches, workers, workers * ahead)
        else:
            decoded = ((cursor, _decode(config, parts)) for cursor, parts in batches)
        with closing(decoded):
            for cursor, (rows, counts) in decoded:
                if counts.skipped:
                    report_faults(counts, config.on_bad_record)
                    skipped.append(counts)
                yield cursor, rows


def _decode(config: DataConfig, parts: _Parts) -> tuple[Rows, RecordCounts]:
    decoded = [ImageEncoder(config).encode_between(*part) for part in parts]
    return Rows.join([rows for rows, _ in decoded]), sum((counts for _, counts in decoded), RecordCounts())


def _decode_ahead(config: DataConfig, batches: _Batches, workers: int, window: int) -> _Decoded:
    """An error in reading ahead waits until the batches before it have been given."""
    pending: deque[tuple[Cursor, Future[tuple[Rows, RecordCounts]]]] = deque()
    failure: PacelineError | None = None
    pool = ThreadPoolExecutor(workers, "paceline-loader")
    try:
        while True:
            try:
                while len(pending) <= window and (batch := next(batches, None)):
                    pending.append((batch[0], pool.submit(_decode, config, batch[1])))
            except PacelineError as error:
                failure = error
            if not pending:
                break
            cursor, decoding = pending.popleft()
            yield cursor, decoding.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if failure:
        raise failure
