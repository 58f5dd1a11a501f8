"""A position in the data, between two batches. No buffer's contents are needed to resume from it."""

from typing import Annotated, Any, NotRequired

from pydantic import GetPydanticSchema
from typing_extensions import TypedDict

from paceline.base.values import Json

_AS_ANY_MAP = GetPydanticSchema(lambda _, handler: handler(Json))
"""Messages and manifests carry these parts unchanged, since a user's own loader may have other keys."""


class InterleaverState(TypedDict):
    """Where one source stands within a lane."""

    passes: int
    next: int
    """How many units of this pass have been opened."""
    draws: int
    found: bool
    """Whether any record has been read."""
    open: list[list[int]]
    """Pairs of a unit and the place of its next record."""


class LaneState(TypedDict, total=False):
    """It is empty at the start of an epoch. Files have the first three keys, and endless data the others."""

    chunks: int
    clock: int
    strands: list[InterleaverState]
    """One for each source."""
    position: Any
    """The endless source's own."""
    records: int
    arrived: float | None
    until: int
    is_fixed: bool


CarriedLaneState = Annotated[LaneState, _AS_ANY_MAP]


class Counts(TypedDict):
    """`RecordCounts`, as it is stored."""

    records: int
    skipped: int
    faults: list[Json]
    counts: dict[str, int]
    causes: dict[str, int]
    row_tokens: NotRequired[list[int]]


class MixPlace(TypedDict):
    """Where a source stands: so many rows into the chunk that this state gives in this pass."""

    passes: int
    state: LaneState
    row: int
    tokens: int
    has_rows: bool
    has_ended_pass: bool
    """In this epoch."""


class MixState(TypedDict):
    batches: int
    since: int
    """The step since which the weights hold."""
    places: list[MixPlace]


class Cursor(TypedDict):
    """It is never changed once made, since later ones share its parts."""

    version: int
    epoch: int
    lanes: list[CarriedLaneState | None]
    """After an epoch's last batch, all are None."""
    lane: int
    row: int
    """The next batch starts this many rows into the chunk that `lane` gives from its state."""
    tally: Annotated[Counts, _AS_ANY_MAP]
    """Of every chunk that has given a row, that one included."""
    mix: NotRequired[Annotated[MixState, _AS_ANY_MAP]]
    """In a mix by tokens, where each source stands. `lanes` then only shows whether the epoch has ended."""
