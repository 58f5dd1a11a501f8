"""A batch as the one who orders batches sees it: where its rows are, and not the rows."""

from dataclasses import dataclass, field

from paceline.base.values import Json
from paceline.wire.cursor import Cursor
from paceline.wire.messages.data import BatchRef


@dataclass(frozen=True)
class BatchInfo:
    ref: BatchRef
    epoch: int
    rows: int
    cursor: Cursor
    """The position after this batch. Do not change it: later cursors share its parts."""
    skipped: int
    """The bad records so far, each counted once however many epochs have passed."""
    report: Json
    """What else the data has held so far; see `RecordCounts.report`."""
    spent: int = 0
    """No later batch needs a chunk whose number is lower."""
    ends_step: bool = False
    figures: Json = field(default_factory=dict)
    """What endless data adds to the metrics."""
