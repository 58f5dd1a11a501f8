"""Arrow, as `datasets` saves it (a stream) and as Feather (a file). A unit is a run of record batches.

A stream has no index, so a local one is walked once for its batches' offsets. A unit is then read as a
stream of its own: the schema, and those batches. Any other stream is one unit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.base.errors import InputError
from paceline.data.formats.arrow_columns import cells_of, find_fields
from paceline.data.formats.base import File, Query
from paceline.data.formats.spans import open_seekable
from paceline.data.records import Cells
from paceline.storage.urls import WITHIN, is_url

FILE_MAGIC = b"ARROW1"

_RUN_BYTES = 1 << 17


class Arrow:
    def survey(self, file: File, query: Query, unit_bytes: int) -> File:
        """`cuts` has each unit's start, and the end, as [position, rows before it]."""
        with _reading(file, query) as (ipc, stream):
            is_stream = stream.read(len(FILE_MAGIC)) != FILE_MAGIC
            stream.seek(0)
            reader = ipc.open_stream(stream) if is_stream else ipc.open_file(stream)
            layout = {"names": find_fields(file, query, reader.schema), "stream": is_stream}
            cuts = (
                _cut_stream(file, reader.schema, unit_bytes) if is_stream else _cut_file(reader, unit_bytes)
            )
        if not cuts:
            return replace(file, counts="item", layout=layout)
        return replace(
            file, counts="row", units=len(cuts) - 1, layout=layout | {"cuts": cuts}, records=cuts[-1][1]
        )

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        place = 1 + (file.layout["cuts"][unit][1] if "cuts" in file.layout else 0)
        with _reading(file, query) as (ipc, stream):
            for batch in _batches(ipc, stream, file, unit):
                batch.validate(full=True)
                step = min(max(_RUN_BYTES * len(batch) // max(batch.nbytes, 1), 1), 4096)
                for run in (batch[at : at + step] for at in range(0, len(batch), step)):
                    if place + len(run) > start:
                        yield Cells(
                            place + np.arange(len(run)),
                            [cells_of(run, each) for each in file.layout["names"]],
                        )
                    place += len(run)


def _batches(ipc: Any, stream: Any, file: File, unit: int) -> Any:
    if not (cuts := file.layout.get("cuts")):
        return ipc.open_stream(stream)
    (low, _), (high, _) = cuts[unit : unit + 2]
    if not file.layout["stream"]:
        return map(ipc.open_file(stream).get_batch, range(low, high))
    schema = stream.read(cuts[0][0])
    stream.seek(low)
    return ipc.open_stream(schema + stream.read(high - low))


def _cut_file(reader: Any, unit_bytes: int) -> list[list[int]]:
    batches = map(reader.get_batch, range(reader.num_record_batches))
    return _join(0, ((index + 1, batch) for index, batch in enumerate(batches)), unit_bytes)


def _cut_stream(file: File, schema: Any, unit_bytes: int) -> list[list[int]] | None:
    """A batch with a dictionary needs the messages before it."""
    import pyarrow

    if file.compression or is_url(file.path) or WITHIN in file.path or "dictionary<" in str(schema):
        return None
    with pyarrow.memory_map(file.path) as mapped:
        reader = pyarrow.ipc.open_stream(mapped)
        return _join(mapped.tell(), ((mapped.tell(), batch) for batch in reader), unit_bytes)


def _join(first: int, batches: Iterator[tuple[int, Any]], unit_bytes: int) -> list[list[int]]:
    """Each batch comes with the position after it."""
    cuts, size = [[first, 0]], unit_bytes
    for end, batch in batches:
        if size >= unit_bytes:
            cuts.append(cuts[-1])
            size = 0
        cuts[-1], size = [end, cuts[-1][1] + len(batch)], size + batch.nbytes
    return cuts


@contextmanager
def _reading(file: File, query: Query) -> Iterator[tuple[Any, Any]]:
    import pyarrow.ipc

    try:
        with open_seekable(file, query) as stream:
            yield pyarrow.ipc, stream
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file.path} is cut short or damaged ({error}); fetch it again") from None
