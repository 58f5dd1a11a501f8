"""A user's `Source` as a format. A place is a record's number from 1, in the source or in its part.

The first file of the listing is the user's Python file, with no units, so that a change to it is noticed
like a change to any data. The others stand for the records, and have no fingerprint.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from os import getpid
from pathlib import Path
from traceback import walk_tb
from typing import Any

import numpy as np

from paceline.base.digest import digest
from paceline.base.errors import InputError, JobError, PacelineError
from paceline.base.user_code import load_class
from paceline.base.values import Json
from paceline.config.data import SourceConfig, Split
from paceline.data.formats.base import File, Format, Query, find_columns
from paceline.data.listing.fingerprints import take_fingerprint
from paceline.data.records import Bad, Cells, replace_surrogates
from paceline.data.source import Source

_SPEC = re.compile(r".+\.py:\w+")
_RECORDS_SCANNED = 32
_UNITS_WANTED = 512
_MOST_PER_UNIT = 4096
_RUN_BYTES = 1 << 16
_RUN_RECORDS = 256

_instances: dict[str, tuple[int, Source]] = {}
_checked: set[tuple[int, str]] = set()


def names_user_source(settings: SourceConfig, split: Split) -> bool:
    return any(map(_SPEC.fullmatch, settings.locations(split)))


def scan_user_source(query: Query, split: Split) -> Iterator[File]:
    spec, *others = query.source.locations(split)
    if others:
        raise InputError("a source of your own cannot share a list with others; make each an entry of `mix`")
    layout: Json = {
        "spec": spec,
        "split": split,
        "stored": query.source.stored_split(split),
    }
    if query.source.has_split_column and layout["stored"] == "train":
        layout["split_column"] = [len(query.columns), query.source.split_column]
        query = replace(query, columns=[*query.columns, layout["split_column"][1]])
    source = _instance(layout, query, fresh=True)
    with _translating_errors(spec):
        is_indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
        files = _scan_indexed(source, layout) if is_indexed else _scan_parts(source, layout)
        head = _head(source, files[0].layout) if files else []
    if names := list({str(name): 0 for record in head if isinstance(record, Mapping) for name in record}):
        _check_columns(files[0], query, names)
        found = {"labelled": "label" in names, "optional": list(query.optional_among(files[0], names))}
        files = [replace(file, layout=file.layout | found) for file in files]
    if files:
        files[0] = replace(files[0], layout=files[0].layout | {"head": _digest_of(head)})
    if files and files[0].records:  # Lanes, and how soon `size()` gives up, follow from sizes.
        files = [replace(files[0], size=files[0].records * sum(map(_size_of, head)) // len(head))]
    code = Path(spec.rpartition(":")[0])
    size = code.stat().st_size
    fingerprint = take_fingerprint(str(code), size, size, None)
    yield File(str(code), size, "python", fingerprint, counts="row", units=0)
    yield from files


class UserSource(Format):
    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        layout, source = file.layout, _instance(file.layout, query)
        _check_head(source, layout)
        first, stop = 0, None
        if "count" in layout:
            first, stop = (layout["count"] * index // file.units for index in (unit, unit + 1))
        first = max(first, start - 1)
        with _translating_errors(layout["spec"]):
            records = _records(source, layout, first, stop)
            while run := _next_run(records):
                wanted = (*query.columns, *layout.get("optional", query.optional))
                columns = [[_cell(record, column, query) for record in run] for column in wanted]
                yield Cells(first + 1 + np.arange(len(run)), columns)
                first += len(run)


def poll_user_source(query: Query, position: Any, most: int) -> list[list[Any]]:
    spec = str(query.source.path)
    source = _instance({"spec": spec, "stored": "train"}, query)
    with _translating_errors(spec):
        return [_plain(each) for each in islice(source.poll(position, most), most)]


def _instance(layout: Json, query: Query, *, fresh: bool = False) -> Source:
    """One for each process, since a forked one must not share its parent's open files."""
    options = query.source.source_options
    name = digest(layout["spec"], layout["stored"], options)
    if fresh or name not in _instances or _instances[name][0] != getpid():
        key = "path" if layout["stored"] == "train" else layout["stored"]
        kind = load_class(layout["spec"], Source, f"data.{key}")
        with _translating_errors(layout["spec"]):
            _instances[name] = getpid(), kind(options or {}, layout["stored"])
    return _instances[name][1]


def _check_head(source: Source, layout: Json) -> None:
    """Once for each instance. Comparing all records would take as long as an epoch."""
    if "head" not in layout or (id(source), layout["head"]) in _checked:
        return
    with _translating_errors(layout["spec"]):
        if _digest_of(_head(source, layout)) != layout["head"]:
            raise InputError(
                f"{layout['spec']} gives other records than when this run started. Put its data back, or "
                "start a new run. A source must give the same records in the same order every time."
            )
    _checked.add((id(source), layout["head"]))


def _head(source: Source, layout: Json) -> list[Any]:
    return list(map(_plain, islice(_records(source, layout, 0), _RECORDS_SCANNED)))


def _digest_of(value: Any) -> str:
    """Other objects count by their types, since their texts may hold addresses."""
    if isinstance(value, dict):
        return digest(sorted([str(name), _digest_of(item)] for name, item in value.items()))
    if isinstance(value, list):
        return digest(list(map(_digest_of, value)))
    return digest(repr(value) if isinstance(value, str | bytes | int | float) else type(value).__name__)


def _scan_indexed(source: Any, layout: Json) -> list[File]:
    count = len(source)
    units = min(count, max(_UNITS_WANTED, math.ceil(count / _MOST_PER_UNIT)))
    layout = {**layout, "count": count}
    return [File(layout["spec"], None, "own", counts="row", units=units, layout=layout, records=count)]


def _scan_parts(source: Source, layout: Json) -> list[File]:
    spec = layout["spec"]
    if type(source).read is Source.read:
        raise InputError(f"{spec} gives no records; define __len__ and __getitem__, or read")
    parts = list(source.parts())
    if not all(isinstance(part, str) for part in parts) or len(set(parts)) < len(parts):
        raise InputError(f"{spec}: parts() should give distinct strings, not {parts!r:.80}")
    return [
        File(f"{spec} ({part})", _size_if_file(part), "own", counts="item", layout={**layout, "part": part})
        for part in parts
    ]


def _size_if_file(part: str) -> int | None:
    try:
        return Path(part).stat().st_size if Path(part).is_file() else None
    except (OSError, ValueError):
        return None


def _check_columns(file: File, query: Query, names: list[str]) -> None:
    for wanted, index in zip(query.columns, find_columns(file, query, names), strict=False):
        if index is not None and names[index] != wanted:
            raise InputError(f"{file.path} has no column {wanted!r}. Did you mean {names[index]!r}?")


def _records(source: Any, layout: Json, first: int, stop: int | None = None) -> Iterator[Any]:
    if "part" in layout:
        return islice(source.read(layout["part"]), first, None)
    if len(source) != layout["count"]:
        raise InputError(
            f"{layout['spec']} had {layout['count']:,} records when this run started, and has "
            f"{len(source):,}. Put its data back, or start a new run."
        )
    return (source[index] for index in range(first, layout["count"] if stop is None else stop))


def _next_run(records: Iterator[Any]) -> list[Any]:
    run, size = [], 0
    for record in records:
        run.append(_plain(record))
        size += _size_of(run[-1])
        if size >= _RUN_BYTES or len(run) == _RUN_RECORDS:
            break
    return run


def _plain(value: Any) -> Any:
    """A copy in Python's own types, as a file's reader gives them. The source may reuse its objects."""
    if isinstance(value, str):
        return replace_surrogates(str(value))
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _size_of(value: Any) -> int:
    if isinstance(value, Mapping | list):
        return sum(map(_size_of, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, str | bytes) else 8


def _cell(record: Any, column: str | int, query: Query) -> Any:
    if isinstance(record, dict):
        return record.get(column)
    if isinstance(record, Bad) or (isinstance(record, str) and len(query.columns) == 1):
        return record if column in query.columns else None
    return Bad(f"the record is {type(record).__name__}, not a dict by column")


@contextmanager
def _translating_errors(spec: str) -> Iterator[None]:
    try:
        yield
    except PacelineError:
        raise
    except Exception as error:
        path = spec.rpartition(":")[0]
        lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
        where = f", at line {lines[-1]}" if lines else ""
        raise JobError(f"{spec} failed{where}: {type(error).__name__}: {error}") from error
