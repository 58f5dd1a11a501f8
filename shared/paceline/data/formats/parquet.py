"""Parquet. A unit is a row group, and only the wanted columns are decoded, a few pages at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.base.errors import InputError
from paceline.data.formats.arrow_columns import cells_of, columns_holding, find_fields
from paceline.data.formats.base import File, Query
from paceline.data.formats.spans import open_seekable
from paceline.data.line_numbers import Origin
from paceline.data.records import Cells

_RUN_BYTES = 1 << 17
_FOOTERS_KEPT = 64

_footers: dict[Origin, Any] = {}


class Parquet:
    def survey(self, file: File, query: Query, unit_bytes: int) -> File:
        with _open(file, query) as parquet:
            layout = {"names": find_fields(file, query, parquet.schema_arrow)}
            rows = parquet.metadata.num_rows
            return replace(file, counts="row", units=parquet.num_row_groups, layout=layout, records=rows)

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        names = file.layout["names"]
        with _open(file, query) as parquet:
            group = parquet.metadata.row_group(unit)
            place = 1 + sum(parquet.metadata.row_group(index).num_rows for index in range(unit))
            rows = min(max(_RUN_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 4096)
            for batch in parquet.iter_batches(rows, [unit], columns_holding(names), use_threads=False):
                if place + len(batch) > start:
                    yield Cells(place + np.arange(len(batch)), [cells_of(batch, name) for name in names])
                place += len(batch)


@contextmanager
def _open(file: File, query: Query) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    stream = open_seekable(file, query)
    try:
        with stream:
            parquet = pyarrow.parquet.ParquetFile(
                stream,
                metadata=_footers.get(file.origin),
                buffer_size=1 << 18,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            if len(_footers) >= _FOOTERS_KEPT:
                _footers.clear()
            _footers[file.origin] = parquet.metadata
            yield parquet
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file.path} is cut short or damaged ({error}); fetch it again") from None
