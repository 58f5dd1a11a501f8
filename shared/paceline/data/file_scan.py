"""Finds the files of one source and cuts them into units, from their metadata and first bytes."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from paceline.base.values import Json
from paceline.config.data import Split
from paceline.config.data_source import HELD_OUT
from paceline.data.fingerprints import take_fingerprint
from paceline.data.formats.base import File, MissingColumn, Query, find_column
from paceline.data.formats.detect import detect
from paceline.data.formats.dispatch import FORMATS, read_cells
from paceline.data.formats.generated_text import generated_file
from paceline.data.formats.user_source import names_user_source, scan_user_source
from paceline.data.split_column import names_splits, splits_of, usual_split_columns
from paceline.data.split_files import find_files
from paceline.data.split_names import hinted_split
from paceline.storage.hub import is_hub_dataset
from paceline.storage.urls import is_url

log = logging.getLogger(__name__)

F = TypeVar("F", str, File)
T = TypeVar("T")

# Many small units shuffle well; each costs a seek or a request, so their size grows with the data.
_UNITS_WANTED = 512
_SMALLEST_UNIT = 4 << 10
_LARGEST_UNIT = 4 << 20
_REQUESTS_AT_ONCE = 16
_PARTITION = re.compile(r"/([^/=?]+)=([^/]*)(?=/)")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def scan_files(
    query: Query, split: Split, instead: Callable[[Query, MissingColumn], tuple[Query, Json]] | None = None
) -> Iterator[File]:
    """Lazily, so that `max_samples` need not look at files that it leaves out.

    For a file that lacks a column, `instead` gives another query and a note for its layout, or raises.
    """
    source = query.source
    if source.preset == "dummy" and not source.locations(split):
        yield generated_file("train" if source.held_out(split) else split)
        return
    if names_user_source(source, split):
        yield from scan_user_source(query, split)
        return
    sizes = find_files(query, split)
    total = sum(size or 0 for size in sizes.values())
    unit_bytes = min(max(total // _UNITS_WANTED, _SMALLEST_UNIT), _LARGEST_UNIT)
    query = replace(query, download=False)
    scan_file = _scan_training_file if split == "train" or source.held_out(split) else _scan_with_partitions

    def scan(path: str) -> File:
        size = sizes[path]
        file = detect(File(path, size, "", take_fingerprint(path, size, total, query.cache_dir)), query)
        try:
            return scan_file(file, query, unit_bytes)
        except MissingColumn as missing:
            if instead is None:
                raise
            other, note = instead(query, missing)
        file = scan_file(file, other, unit_bytes)
        return replace(file, layout=file.layout | note)

    paths = list(sizes)[: query.most_hub_files if all(map(is_hub_dataset, sizes)) else None]
    yield from map(scan, paths) if source.max_samples else for_each_file(scan, paths)


def column_names(query: Query, split: Split) -> list[str]:
    """Those of the first file, if it has any."""
    source = query.source.model_copy(update={"max_samples": 1})
    try:
        next(scan_files(replace(query, source=source, columns=["\0"], choose_optional=None), split), None)
    except MissingColumn as missing:
        return list(missing.names)
    return []


def for_each_file(action: Callable[[F], T], files: list[F]) -> list[T]:
    """Several at a time if they are remote."""
    if not any(is_url(file if isinstance(file, str) else file.path) for file in files):
        return list(map(action, files))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(action, files))


def _scan_training_file(file: File, query: Query, unit_bytes: int) -> File:
    """With its split column: the one that the settings name, or else one that plainly holds splits."""
    source, columns = query.source, list[str]()

    def with_split_column(column: str | int) -> File:
        found = _scan_with_partitions(file, replace(query, columns=[*query.columns, column]), unit_bytes)
        return replace(
            found, records=None, layout=found.layout | {"split_column": [len(query.columns), column]}
        )

    def note_columns(file: File, names: Sequence[str]) -> Sequence[str]:
        columns[:] = names
        return query.optional_among(file, names)

    if source.has_split_column:
        assert source.split_column is not None
        return with_split_column(source.split_column)
    plain = _scan_with_partitions(file, replace(query, choose_optional=note_columns), unit_bytes)
    is_wanted_whole = (
        source.split_column is False or hinted_split(source.split or Path(file.path).name) in HELD_OUT
    )
    for column in () if is_wanted_whole or not plain.units else usual_split_columns(query, columns):
        first = next(read_cells(query, found := with_split_column(column), 0), None)
        if first and names_splits(first.splits or []):
            if None in splits_of(first.splits or [], query):
                log.warning(
                    "not training on the records of %s that its column %r holds out", file.path, column
                )
            return found
    return plain


def _scan_with_partitions(file: File, query: Query, unit_bytes: int) -> File:
    """A column that the file lacks may be in the name of a folder, as in Hive's day=monday."""
    try:
        return _scan(file, query, unit_bytes)
    except MissingColumn as missing:
        folders = {unquote(name): unquote(value) for name, value in _PARTITION.findall(file.path)}
        lacking = {at: c for at, c in enumerate(query.columns) if find_column(c, missing.names) is None}
        places = {at: find_column(c, list(folders)) for at, c in lacking.items() if isinstance(c, str)}
        found = {at: list(folders.values())[place] for at, place in places.items() if place is not None}
        if not found:
            missing.names = [*missing.names, *(name for name in folders if name not in missing.names)]
            raise
    stored = [wanted for index, wanted in enumerate(query.columns) if index not in found]
    file = _scan(file, replace(query, columns=stored), unit_bytes)
    partitions = [[index, None if value == _NO_PARTITION else value] for index, value in found.items()]
    return replace(file, layout=file.layout | {"partitions": partitions})


def _scan(file: File, query: Query, unit_bytes: int) -> File:
    """A file that is not named as a table is one if the settings speak of its columns."""
    source = query.source
    if file.format == "text" and not (source.file_type or source.documents):
        needs_columns = query.config.kind != "text" or source.has_responses or query.config.has_text_fields
        has_form = (source.delimiter, source.columns, source.quoting, source.escape) != (None,) * 4
        if needs_columns or (has_form and not query.config.mix):
            return FORMATS["tsv"].scan(replace(file, format="tsv"), query, unit_bytes)
        if has_form or source.text_column is not None or source.header is not None:
            with suppress(MissingColumn):
                table = FORMATS["tsv"].scan(replace(file, format="tsv"), query, unit_bytes)
                if table.layout.get("regular"):
                    return table
    return FORMATS[file.format].scan(file, query, unit_bytes)
