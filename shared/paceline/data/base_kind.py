"""What differs between the kinds of data: text, tables and images."""

from collections.abc import Iterator
from typing import Protocol

from paceline.base.values import Json
from paceline.config.data import SourceConfig, Split
from paceline.data.chunk import Chunk
from paceline.data.formats.base import File, Query
from paceline.data.formats.dispatch import read_cells
from paceline.data.record_counts import RecordCounts
from paceline.data.records import Block, Cells
from paceline.data.rows import NumpyBatch, Rows


class Encoder(Protocol):
    def encode(self, chunk: Chunk) -> tuple[Rows, RecordCounts]:
        """A pure function of the chunk. The counts are added to the chunk's own."""


class Measurer(Protocol):
    """Gathers what `paceline-loader inspect` says about a kind's records, such as their lengths."""

    def add(self, chunk: Chunk, rows: Rows) -> None: ...
    def facts(self) -> dict[str, str]: ...


class Kind(Protocol):
    """Cheap to make: whatever takes time to load belongs to the encoder."""

    chunk_records: int
    chunk_bytes: int
    """A chunk ends when it reaches either, unless `buffer_size` is set."""

    def query(self, source: SourceConfig) -> Query:
        """What to read from a source's files."""

    def scan(self, query: Query, split: Split) -> Iterator[File]:
        """The files of a source, in their natural order."""

    def pin(self) -> Json | None:
        """For a listing: `{"tokenizer": name, "digest": ...}` if the rows depend on a tokenizer's files."""
        return None

    def read_cells(self, query: Query, file: File, unit: int, start: int) -> Iterator[Cells]:
        return read_cells(query, file, unit, start)

    def records(self, cells: Cells, query: Query, file: File) -> Block:
        """Turn cells into records, in the loader. Rows that the settings filter out are left out."""

    def encoder(self) -> Encoder: ...

    def collate(self, rows: Rows) -> NumpyBatch:
        """Widen rows into a batch of new, writable arrays, in their consumer."""

    def measurer(self) -> Measurer: ...

    def describe(self, batch: NumpyBatch) -> str:
        """A batch as `paceline-loader inspect` shows it."""
