"""Every format by name, and the file names and `file_type`s that stand for each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paceline.data.formats.arrow import Arrow
from paceline.data.formats.base import File, Format, Query
from paceline.data.formats.delimited import Delimited
from paceline.data.formats.generated_text import GeneratedText
from paceline.data.formats.json import JsonFormat
from paceline.data.formats.libsvm import Libsvm
from paceline.data.formats.parquet import Parquet
from paceline.data.formats.plain_text import PlainText
from paceline.data.formats.token_ids import TokenIds
from paceline.data.formats.user_source import UserSource
from paceline.data.formats.webdataset import WebDataset
from paceline.data.formats.xlsx import Workbook
from paceline.data.records import Cells

FORMATS: dict[str, Format] = {
    "text": PlainText(),
    "json": JsonFormat(),
    "csv": Delimited(","),
    "tsv": Delimited("\t"),
    "parquet": Parquet(),
    "arrow": Arrow(),
    "xlsx": Workbook(),
    "ids": TokenIds(),
    "webdataset": WebDataset(),
    "sentences": GeneratedText(),
    "libsvm": Libsvm(),
    "own": UserSource(),
}

FILE_TYPES = {
    **dict.fromkeys(("text", "txt", "md", "rst", "raw", "tokens"), "text"),
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines", "jl"), "json"),
    **dict.fromkeys(("tsv", "tab"), "tsv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("libsvm", "svm", "svmlight", "libffm", "ffm"), "libsvm"),
    **dict.fromkeys(("arrow", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("xlsx", "xlsm"), "xlsx"),
    **dict.fromkeys(("bin", "npy"), "ids"),
    **dict.fromkeys(("webdataset", "tar", "tgz"), "webdataset"),
    "csv": "csv",
}
"""A file name's suffix, or a value of `file_type`, to a key of FORMATS."""


_TABLES = ("csv", "tsv", "xlsx")

FORMATS_BY_KEY = {
    **dict.fromkeys(("delimiter", "quoting", "escape"), ("csv", "tsv")),
    **dict.fromkeys(("header", "columns"), _TABLES),
    "text_column": (*_TABLES, "json", "parquet", "arrow", "own", "ids"),
    "encoding": ("text", "json", "csv", "tsv", "libsvm"),
    "documents": ("text",),
    "sheet": ("xlsx",),
    "records_key": ("json",),
    "token_dtype": ("ids",),
    "source_options": ("own",),
}
"""The settings that only some formats use."""


def read_cells(query: Query, file: File, unit: int, start: int = 0) -> Iterator[Cells]:
    """With the columns that its folders' names hold, and nulls for the optional ones that it has not read."""
    split_at, split_column = file.layout.get("split_column", (None, None))
    if split_at is not None:
        query = replace(query, columns=[*query.columns, split_column])
    wanted = len(query.columns) + len(query.optional)
    for cells in FORMATS[file.format].read(file, query, unit, start):
        for index, value in file.layout.get("partitions", ()):
            cells.columns.insert(index, [value] * len(cells.places))
        cells.columns.extend([None] * len(cells.places) for _ in range(len(cells.columns), wanted))
        yield cells if split_at is None else replace(cells, splits=cells.columns.pop(split_at))


def read_rows(query: Query, file: File) -> Iterator[tuple[Any, ...]]:
    for unit in range(file.used_units):
        for cells in read_cells(query, file, unit):
            yield from zip(*cells.columns, strict=True)
