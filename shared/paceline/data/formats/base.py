"""What a file format is given, and what it must do."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import BinaryIO, Protocol

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig
from paceline.data.line_numbers import Origin
from paceline.data.records import Bad, Cells
from paceline.storage.files import open_file
from paceline.storage.urls import WITHIN, is_url

MAX_RECORD_BYTES = 64 << 20
_SMALL_REMOTE_FILE = 16 << 20


RULES = 2
"""The version under which new files are listed; see `paceline.data.listing.reading_rules`."""


@dataclass(frozen=True)
class File:
    """One entry of a listing."""

    path: str
    size: int | None
    format: str
    fingerprint: str = ""
    """A digest of its contents, or of samples of them; see `fingerprints`."""
    compression: str | None = None
    encoding: str = "utf-8"
    newline: str = "\n"
    counts: str = "line"
    """What a place counts. With "byte" or "row", a unit can be resumed without rereading the file."""
    units: int = 1
    layout: Json = field(default_factory=dict)
    """Whatever else the format found out."""
    records: int | None = None
    """How many it holds, where the metadata says."""
    last_unit: int | None = None
    last_place: int | None = None
    """Where `max_samples` ends it."""
    stamp: str | None = None
    digest: str | None = None
    """Where the fingerprint does not cover every byte; see `change_detection`."""
    rules: int = 1
    """The version of the rules that it was listed under, and is read by; see `reading_rules`."""

    @property
    def used_units(self) -> int:
        return self.units if self.last_unit is None else self.last_unit + 1

    @property
    def seekable(self) -> bool:
        """Whether its bytes are UTF-8 text as they lie, so that reading can start at any of them."""
        plain = self.compression is None and self.encoding in ("utf-8", "utf-8-sig") and self.newline == "\n"
        return plain and self.size is not None and WITHIN not in self.path

    @property
    def origin(self) -> Origin:
        return Origin(self.path, self.counts, self.fingerprint)

    def to_json(self) -> Json:
        return {"mark" if key == "fingerprint" else key: value for key, value in vars(self).items()}


def files_of(listed_source: Json) -> list[File]:
    stored = listed_source["files"]
    return [File(**{"fingerprint" if key == "mark" else key: each[key] for key in each}) for each in stored]


def all_files(listing: Json) -> list[File]:
    return [file for source in listing["sources"] for file in files_of(source)]


def with_files(listing: Json, change: Callable[[File], File]) -> Json:
    sources = [each | {"files": [change(f).to_json() for f in files_of(each)]} for each in listing["sources"]]
    return listing | {"sources": sources}


@dataclass(frozen=True)
class Query:
    """What is wanted from the files of one source."""

    config: DataConfig
    source: SourceConfig
    columns: Sequence[str | int]
    """By name, or by number from 0."""
    optional: Sequence[str] = ()
    """Further columns, which read as nulls where a file lacks them."""
    choose_optional: Callable[[File, Sequence[str]], Sequence[str]] | None = None
    """Picks those in place of `optional`, or refuses a file, once its columns are known."""
    download: bool = True
    most_hub_files: int | None = None
    """For a first look, which should leave the hub's allowance of requests to the run."""

    @property
    def cache_dir(self) -> str | None:
        return self.config.cache_dir

    @property
    def record_limit(self) -> int:
        return self.source.max_record_bytes or MAX_RECORD_BYTES

    @property
    def too_large(self) -> Bad:
        return Bad(f"the record is over {self.record_limit:,} bytes; split it, or raise max_record_bytes")

    def fits(self, names: Sequence[str]) -> bool:
        return all(find_column(wanted, names) is not None for wanted in self.columns)

    def optional_among(self, file: File, names: Sequence[str]) -> Sequence[str]:
        return self.choose_optional(file, names) if self.choose_optional else self.optional

    def open(self, file: File) -> BinaryIO:
        small = file.units > 1 and (file.size or 0) <= _SMALL_REMOTE_FILE
        if small and is_url(file.path) and not self.cache_dir:
            return io.BytesIO(_whole(file.origin, file.size))
        return open_file(file.path, self.cache_dir, download=self.download, size=file.size)


class MissingColumn(InputError):
    names: Sequence[str] = ()
    """Those that the file has."""


class Format(Protocol):
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        """`file` with its units and layout. Raises MissingColumn if it lacks a wanted column."""
        return file

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        """The rows of a unit. Those before the place `start` may be left out; 0 is the unit's start."""


def find_column(wanted: str | int, names: Sequence[str]) -> int | None:
    """An exact name wins over one that differs in letter case or in white space around it."""
    if isinstance(wanted, int):
        return wanted if wanted < len(names) else None
    if wanted in names:
        return names.index(wanted)
    near = [index for index, name in enumerate(names) if name.strip().casefold() == wanted.casefold()]
    return near[0] if len(near) == 1 else None


def find_columns(file: File, query: Query, names: Sequence[str], advice: str = "") -> list[int | None]:
    """The wanted ones, and then the optional ones."""
    found = []
    for wanted in query.columns:
        if (index := find_column(wanted, names)) is None:
            there = ", ".join(repr(name[:40]) for name in names[:50]) or "none"
            error = MissingColumn(
                f"{file.path} has no column {wanted!r}. Its columns are: {there}. Name one of them{advice}."
            )
            error.names = names
            raise error
        if isinstance(wanted, str) and names.count(wanted) > 1:
            raise InputError(f"{file.path} has two columns named {wanted!r}; rename one, or set `columns`")
        found.append(index)
    further = (find_column(name, names) for name in query.optional_among(file, names))
    return [*found, *(None if index in found else index for index in further)]


@lru_cache(maxsize=4)
def _whole(origin: Origin, size: int | None) -> bytes:
    """Small files have small units, which would each cost several requests."""
    with open_file(origin.path, size=size) as stream:
        return stream.read()
