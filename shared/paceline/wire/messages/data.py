"""From files to rows in Redis: what a feed, the loaders and the tokenizers tell each other."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from paceline.base.values import FrozenModel, Json
from paceline.wire.array import Array
from paceline.wire.cursor import CarriedLaneState, LaneState
from paceline.wire.message import Message

Split = Literal["train", "validation", "test"]
FeedId = Annotated[str, Field(pattern=r"^(feed|guest):[0-9a-z]{1,32}$")]
"""Also the name of the feed's own key, and the start of the names of all its others."""


class RowRange(FrozenModel):
    """Rows `start` up to `stop` of a chunk, which is stored in pieces of `piece_rows` rows."""

    chunk: NonNegativeInt
    start: NonNegativeInt
    stop: PositiveInt
    piece_rows: PositiveInt


class BatchRef(FrozenModel):
    """Where a batch's rows lie in Redis."""

    feed: FeedId
    ranges: tuple[RowRange, ...] = Field(min_length=1)


class Survey(Message):
    """Asks a loader for a split's listing. It answers with `Surveyed` or `Failed`."""

    split: Split = "train"
    fingerprint: str | None = None
    guest: bool = False
    """The asker is no part of the job, so if the fingerprints differ, its own is the wrong one."""
    pinned: Json | None = None
    """A listing from an earlier launch. It is the answer, if its files have not changed."""


class Surveyed(Message):
    listing: Json
    tokenizer: dict[str, bytes] = Field(default_factory=dict)
    """For a job's training split, the files of the tokenizer that the listing pins."""


class ReadChunk(Message):
    """Asks a loader to queue a lane's next chunk as `EncodeChunk`, and then to tell the feed `ChunkRead`."""

    feed: FeedId
    fingerprint: str
    number: NonNegativeInt
    epoch: NonNegativeInt
    lane: NonNegativeInt
    state: CarriedLaneState


class ChunkRead(Message):
    number: NonNegativeInt
    after: CarriedLaneState | None
    """The lane's state after the chunk; null at the end of its epoch."""


class EncodeChunk(Message):
    """Asks any tokenizer to store a chunk's rows, and then to tell the feed `ChunkEncoded`."""

    feed: FeedId
    fingerprint: str
    number: NonNegativeInt
    chunk: bytes
    """A msgpack map; see `paceline.data.chunk`."""
    pin: Json | None = None
    """That of the listing: the tokenizer that the rows must be made with."""


class ChunkEncoded(Message):
    number: NonNegativeInt
    rows: NonNegativeInt
    piece_rows: PositiveInt
    tally: Json


class ChunkFailed(Message):
    """The chunk cannot be read or encoded, and would not be on another try."""

    number: NonNegativeInt
    cause: str
    exit_status: int = 1


class ReadRecords(Message):
    """Asks a loader, with no feed, for one chunk. It answers with `Records` or `Failed`."""

    split: Split = "train"
    epoch: NonNegativeInt = 0
    lane: NonNegativeInt = 0
    state: CarriedLaneState = Field(default_factory=LaneState)


class Records(Message):
    records: list[Any]
    after: CarriedLaneState | None
    """The `state` to ask with next; null at the end of the lane's epoch."""
    lanes: PositiveInt
    tally: Json


class EncodeRecords(Message):
    """Asks a tokenizer, with no feed, for the rows of some records. It answers with `Encoded` or `Failed`."""

    records: list[Any]
    seed: NonNegativeInt = 0


class Encoded(Message):
    arrays: dict[str, Array]
    """All the rows, as one batch."""
    tally: Json
