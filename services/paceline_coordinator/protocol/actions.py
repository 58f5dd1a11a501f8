"""What the coordinator's state machines ask of the shell around them, beside sending messages."""

from dataclasses import dataclass

from paceline.base.values import Json
from paceline.config.data import Split
from paceline.data.feed.batch_info import BatchInfo
from paceline.wire.message import Outgoing
from paceline.wire.messages.model import ShardFile
from paceline.wire.messages.shards import Position
from paceline.wire.messages.training import Sample


@dataclass(frozen=True)
class RecordMetrics:
    """Add a line to the metrics."""

    line: Json


@dataclass(frozen=True)
class Release:
    """The training batches up to this one are in the weights."""

    ticket: BatchInfo


@dataclass(frozen=True)
class Validate:
    """Start offering a held-out split's batches."""

    split: Split


@dataclass(frozen=True)
class WriteSample:
    """Put a sample into the run folder."""

    step: int
    sample: Sample


@dataclass(frozen=True)
class Commit:
    """Write the manifest, and then call `Saves.finish`. With a `problem`, discard the files instead."""

    position: Position
    files: tuple[ShardFile, ...]
    problem: str | None = None


Action = Outgoing | RecordMetrics | Release | Validate | WriteSample | Commit


class Regroup(Exception):
    """This generation cannot go on, and the next can. The text says why."""


class GroupBroken(Regroup):
    """The trainers of `allreduce` mode have lost each other. It may be for good, so it is counted."""
