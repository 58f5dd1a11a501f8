"""A position in the data, between two batches. No buffer's contents are needed to resume from it."""

from typing import NotRequired

from typing_extensions import TypedDict

from paceline.base.values import Json


class Cursor(TypedDict):
    """It is never changed once made, since later ones share its parts."""

    version: int
    epoch: int
    lanes: list[Json | None]
    """Each lane's state. After an epoch's last batch, all are None."""
    lane: int
    row: int
    """The next batch starts this many rows into the chunk that `lane` gives from its state."""
    tally: Json
    """The `RecordCounts` of every chunk that has given a row, that one included."""
    mix: NotRequired[Json]
    """In a mix by tokens, where each source stands. `lanes` then only shows whether the epoch has ended."""
