"""What differs between kinds of data, and the one place that picks a kind."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.data.chunk import Chunk
from paceline.data.formats.base import File, Query
from paceline.data.record_counts import RecordCounts
from paceline.data.records import Block, Cells
from paceline.data.rows import Batch, Rows

if TYPE_CHECKING:
    from paceline.data.order.plan import Plan
    from paceline.data.pipeline import Stream

RankPipeline = Callable[[DataConfig, int, Json, "Plan", int, int, list[RecordCounts]], "Stream"]
"""See `paceline.data.image.rank_pipeline.run_own_rows`."""


class Encoder(Protocol):
    def encode(self, chunk: Chunk) -> tuple[Rows, RecordCounts]:
        """A pure function of the chunk. The tally adds to the chunk's; see `Chunk.refuse`."""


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

    def survey(self, query: Query, split: Split) -> Iterator[File]:
        """The files of a source, in their natural order."""

    def pin(self) -> Json | None:
        """For a listing: `{"tokenizer": name, "digest": ...}` if the rows depend on a tokenizer's files."""

    def records(self, cells: Cells, query: Query, file: File) -> Block:
        """Turn cells into records, in the loader. Rows that the settings filter out are left out."""

    def encoder(self) -> Encoder: ...

    def rank_pipeline(self) -> RankPipeline | None:
        """A pipeline in which one rank of several encodes only its own rows, if the kind has one."""

    def collate(self, rows: Rows) -> Batch:
        """Widen rows into a batch of new, writable arrays, in their consumer."""

    def measurer(self) -> Measurer: ...

    def describe(self, batch: Batch) -> str:
        """A batch as `paceline-loader inspect` shows it."""


def kind_of(config: DataConfig) -> Kind:
    if config.kind == "image":
        from paceline.data.image.kind import ImageKind

        return ImageKind(config)
    if config.kind == "table":
        from paceline.data.table.kind import TableKind

        return TableKind(config)
    from paceline.data.text.kind import TextKind

    return TextKind(config)
