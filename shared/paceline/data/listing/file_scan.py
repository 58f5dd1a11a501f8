"""Finds the files of one source and cuts them into units, from their metadata and first bytes."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import Split
from paceline.config.data_source import SPLIT_KEYS
from paceline.data.formats.base import File, MissingColumn, Query, find_column
from paceline.data.formats.detect import detect
from paceline.data.formats.dispatch import FORMATS, read_cells
from paceline.data.formats.generated_text import generated_file
from paceline.data.formats.user_source import names_user_source, scan_user_source
from paceline.data.listing.fingerprints import take_fingerprint
from paceline.data.splits.column import names_splits, splits_of, usual_split_columns
from paceline.data.splits.files import find_files
from paceline.data.splits.names import is_named_as_held_out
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
        yield generated_file(source.stored_split(split))
        return
    if names_user_source(source, split):
        yield from scan_user_source(query, split)
        return
    sizes = find_files(query, split)
    total = sum(size or 0 for size in sizes.values())
    unit_bytes = min(max(total // _UNITS_WANTED, _SMALLEST_UNIT), _LARGEST_UNIT)
    query = replace(query, download=False)
    scan_file = _scan_training_file if source.stored_split(split) == "train" else _scan_with_partitions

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
        found = with_split_column(source.split_column)
        is_alone = not any(getattr(source, key) is not None for key in SPLIT_KEYS[1:])
        if is_alone and not names_splits(source.split_column, _some_splits(query, found)):
            raise InputError(
                f"the split_column of {file.path} holds no names such as train and test. Say what to hold "
                "out, in validation_split or validation_from."
            )
        return found
    plain = _scan_with_partitions(file, replace(query, choose_optional=note_columns), unit_bytes)
    if source.split_column is False or is_named_as_held_out(source.split or Path(file.path).name):
        return plain
    for column in usual_split_columns(query, columns):
        if names_splits(column, splits := _some_splits(query, found := with_split_column(column))):
            level = logging.WARNING if None in splits_of(splits, query) else logging.INFO
            log.log(level, "not training on any record of %s that its column %r holds out", file.path, column)
            return found
    return plain


def _some_splits(query: Query, file: File) -> list[Any]:
    """From the start of its first unit, and of its last, since it may be sorted by them."""
    units = {0, 0 if is_url(file.path) else file.units - 1} if file.units else ()
    firsts = (
        next((each.splits for each in read_cells(query, file, unit) if each.splits), []) for unit in units
    )
    return list(chain.from_iterable(firsts))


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
