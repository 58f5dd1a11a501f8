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
from paceline.data.formats.base import File, Query, find_columns
from paceline.data.formats.spans import open_seekable
from paceline.data.records import Cells
from paceline.storage.urls import WITHIN, is_url

FILE_MAGIC = b"ARROW1"

_RUN_BYTES = 1 << 17
Field = str | list[str] | None
"""A column's name, the way to a field within one, or None for an optional column that is not there."""


class Arrow:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        """`cuts` has each unit's start, and the end, as [position, rows before it]."""
        with open_arrow(file, query) as (pyarrow, stream):
            is_stream = stream.read(len(FILE_MAGIC)) != FILE_MAGIC
            stream.seek(0)
            reader = pyarrow.ipc.open_stream(stream) if is_stream else pyarrow.ipc.open_file(stream)
            layout = {"names": find_fields(file, query, reader.schema), "stream": is_stream}
            if is_stream:
                cuts = _cut_stream(file, reader, unit_bytes)
            else:
                batches = map(reader.get_batch, range(reader.num_record_batches))
                cuts = _join(0, enumerate(batches, 1), unit_bytes)
        if not cuts:
            return replace(file, counts="item", layout=layout)
        layout["cuts"] = cuts
        return replace(file, counts="row", units=len(cuts) - 1, layout=layout, records=cuts[-1][1])

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        place = 1 + (file.layout["cuts"][unit][1] if "cuts" in file.layout else 0)
        with open_arrow(file, query) as (pyarrow, stream):
            yield from cells_in(_runs(_batches(pyarrow.ipc, stream, file, unit)), file, place, start)


def _batches(ipc: Any, stream: Any, file: File, unit: int) -> Any:
    if not (cuts := file.layout.get("cuts")):
        return ipc.open_stream(stream)
    (low, _), (high, _) = cuts[unit : unit + 2]
    if not file.layout["stream"]:
        return map(ipc.open_file(stream).get_batch, range(low, high))
    schema = stream.read(cuts[0][0])
    stream.seek(low)
    return ipc.open_stream(schema + stream.read(high - low))


def _runs(batches: Any) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)
        step = rows_per_run(len(batch), batch.nbytes)
        yield from (batch[at : at + step] for at in range(0, len(batch), step))


def rows_per_run(rows: int, size: int) -> int:
    return min(max(_RUN_BYTES * rows // max(size, 1), 1), 4096)


def cells_in(batches: Iterator[Any], file: File, place: int, start: int) -> Iterator[Cells]:
    """Of batches whose first row is at `place`."""
    for batch in batches:
        if place + len(batch) > start:
            yield Cells(place + np.arange(len(batch)), [_cells(batch, name) for name in file.layout["names"]])
        place += len(batch)


def _cut_stream(file: File, reader: Any, unit_bytes: int) -> list[list[int]] | None:
    """A batch with a dictionary needs the messages before it."""
    import pyarrow

    if file.compression or is_url(file.path) or WITHIN in file.path or "dictionary<" in str(reader.schema):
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
def open_arrow(file: File, query: Query) -> Iterator[tuple[Any, Any]]:
    """pyarrow, which is slow to import, and the file. Its errors come out as those of a damaged file."""
    import pyarrow.ipc

    try:
        with open_seekable(file, query) as stream:
            yield pyarrow, stream
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file.path} is cut short or damaged ({error}); fetch it again") from None


def find_fields(file: File, query: Query, schema: Any) -> list[Field]:
    is_nested = any("." in str(wanted) for wanted in query.columns)
    fields: list[Field] = [*schema.names, *(_nested(schema, []) if is_nested else ())]
    names = [each if isinstance(each, str) else ".".join(each or ()) for each in fields]
    return [None if index is None else fields[index] for index in find_columns(file, query, names)]


def columns_holding(fields: list[Field]) -> list[str]:
    return list(dict.fromkeys(each if isinstance(each, str) else each[0] for each in fields if each))


def _cells(batch: Any, field: Field) -> list[Any]:
    """Strings that are not UTF-8 come out as bytes, for the kind to judge one by one."""
    import pyarrow

    if field is None:
        return [None] * len(batch)
    if isinstance(field, str):
        column = batch.column(field)
    else:
        from pyarrow.compute import struct_field

        column = struct_field(batch.column(field[0]), field[1:])
    try:
        cells: list[Any] = column.to_pylist()
    except UnicodeDecodeError:
        cells = column.cast(pyarrow.large_binary()).to_pylist()
    return list(map(_without_nulls, cells)) if "struct<" in str(column.type) else cells


def _nested(fields: Any, way: list[str]) -> Iterator[list[str]]:
    import pyarrow

    for field in fields:
        if way:
            yield [*way, field.name]
        if pyarrow.types.is_struct(field.type):
            yield from _nested(field.type, [*way, field.name])


def _without_nulls(value: Any) -> Any:
    """Every row of a column of structs has all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
