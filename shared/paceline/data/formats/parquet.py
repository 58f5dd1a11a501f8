"""Parquet. A unit is a row group, and only the wanted columns are decoded, a few pages at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paceline.data.formats.arrow import cells_in, columns_holding, find_fields, open_arrow, rows_per_run
from paceline.data.formats.base import File, Query
from paceline.data.line_numbers import Origin
from paceline.data.records import Cells

_OPTIONS = {"buffer_size": 1 << 18, "pre_buffer": False, "page_checksum_verification": True}
_FOOTERS_KEPT = 64

_footers: dict[Origin, Any] = {}


class Parquet:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        with _open(file, query) as parquet:
            layout = {"names": find_fields(file, query, parquet.schema_arrow)}
            rows = parquet.metadata.num_rows
            return replace(file, counts="row", units=parquet.num_row_groups, layout=layout, records=rows)

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        names = file.layout["names"]
        with _open(file, query) as parquet:
            group = parquet.metadata.row_group(unit)
            place = 1 + sum(parquet.metadata.row_group(index).num_rows for index in range(unit))
            rows = rows_per_run(group.num_rows, group.total_byte_size)
            batches = parquet.iter_batches(rows, [unit], columns_holding(names), use_threads=False)
            yield from cells_in(batches, file, place, start)


@contextmanager
def _open(file: File, query: Query) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with open_arrow(file, query) as (_, stream):
        parquet = ParquetFile(stream, metadata=_footers.get(file.origin), **_OPTIONS)
        if len(_footers) >= _FOOTERS_KEPT:
            _footers.clear()
        _footers[file.origin] = parquet.metadata
        yield parquet
