"""Which records a batch was made from. Rows do not say, so each record of their chunks is encoded alone."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.base_kind import Encoder
from paceline.data.chunk import Chunk
from paceline.data.kinds import kind_of
from paceline.data.order.lanes import open_lanes
from paceline.data.order.plan_selection import AnyPlan
from paceline.data.pipeline import cut_batches, encode_chunk
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Rows

_EDGE_BYTES = 8 * 24
"""Under `concat`, a record that a row cuts is found by this much of either end."""
_LONGEST_TEXT = 2000


class TracedBatch(NamedTuple):
    rows: Rows
    records: list[Json]
    """Each has its `file`, its place there, and its `text`."""


def traced_batches(
    config: DataConfig, seed: int, listing: Json, plan: AnyPlan, places: range
) -> Iterator[TracedBatch]:
    """Those at these places, counted from where the plan starts, as far as they are in one step."""
    encoder = kind_of(config).encoder()

    def encode(chunk: Chunk) -> tuple[_TracedChunk, int, RecordCounts]:
        rows, counts = encode_chunk(encoder, chunk)
        return _TracedChunk(config, encoder, chunk, rows), len(rows), counts

    with closing(cut_batches(open_lanes(config, seed, listing), plan, encode)) as batches:
        for cut, chunks in islice(batches, places.start, places.stop):
            rows = Rows.join([chunks[part.chunk].rows.between(part.start, part.stop) for part in cut.parts])
            yield TracedBatch(
                rows,
                [each for part in cut.parts for each in chunks[part.chunk].records(part.start, part.stop)],
            )
            if cut.ends_step:
                return


def describe_record(record: Json, longest: int = 200) -> str:
    where = ", ".join(
        str(value) if key == "file" else f"{key} {value}" for key, value in record.items() if key != "text"
    )
    text = record["text"] if len(record["text"]) <= longest else f"{record['text'][:longest]}…"
    return f"{where}: {text!r}" if where else record["text"]


class _TracedChunk:
    def __init__(self, config: DataConfig, encoder: Encoder, chunk: Chunk, rows: Rows) -> None:
        self.rows, self._config, self._encoder, self._chunk = rows, config, encoder, chunk

    def records(self, start: int, stop: int) -> list[Json]:
        if self._config.kind == "text" and not self._config.has_text_fields:
            found = [
                index for piece in _pieces(self.rows.between(start, stop)) for index in self._holding(piece)
            ]
        else:
            ends = list(accumulate(map(len, self._alone)))
            found = [bisect_right(ends, row) for row in range(start, stop)]
        return list(map(self._describe, dict.fromkeys(found)))

    @cached_property
    def _alone(self) -> list[Rows]:
        chunk = replace(self._chunk, files=[], sources=[])
        return [self._encoder.encode(replace(chunk, records=[each]))[0] for each in chunk.records]

    @cached_property
    def _pieces_alone(self) -> list[list[bytes]]:
        return [_pieces(rows) if len(rows) else [] for rows in self._alone]

    def _holding(self, piece: bytes) -> list[int]:
        """Of equal records, the first stands for all."""
        if self._config.packing != "concat":
            return [index for index, own in enumerate(self._pieces_alone) if piece in own][:1]
        whole = (b"".join(own) for own in self._pieces_alone)
        return [
            index
            for index, ids in enumerate(whole)
            if ids and (piece in ids or ids[:_EDGE_BYTES] in piece or ids[-_EDGE_BYTES:] in piece)
        ]

    def _describe(self, index: int) -> Json:
        record, where = self._chunk.records[index], {}
        if self._chunk.files:
            file, place, _ = self._chunk.places[index].tolist()
            where = self._chunk.files[file].fault(place, "", self._config.cache_dir)
            del where["reason"]
        text = record if isinstance(record, str) else json.dumps(record, ensure_ascii=False, default=_spell)
        return where | {"text": text[:_LONGEST_TEXT]}


def _pieces(rows: Rows) -> list[bytes]:
    """The ids of each document's piece in each row. A row's last run is its padding."""
    runs, pieces = rows.ragged["runs"], []
    for row, ids in enumerate(rows.dense["ids"].astype(np.int64)):
        pieces += np.split(ids, runs[row : row + 1].values.cumsum()[:-1])[:-1]
    return [each.tobytes() for each in pieces]


def _spell(value: Any) -> str:
    return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)
