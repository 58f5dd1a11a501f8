"""What the coordinator's state machines ask of the shell around them, beside sending messages."""

from dataclasses import dataclass

from paceline.base.events import Event, EventKind
from paceline.base.values import Json
from paceline.data.feed.batch_info import BatchInfo
from paceline.data.splits.held_out_parts import HeldOutPart
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.members import Left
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

    batch: BatchInfo


@dataclass(frozen=True)
class Validate:
    """Start offering the batches of this."""

    part: HeldOutPart


@dataclass(frozen=True)
class WriteSample:
    """Put a sample into the run folder."""

    step: int
    sample: Sample


@dataclass(frozen=True)
class Commit:
    """Write the manifest, or with a `problem` discard the files. Then call `CheckpointSchedule.finish`."""

    position: Position
    files: tuple[ShardFile, ...]
    problem: str | None = None
    since: str | None = None
    """For a delta, the version that it counts from."""


@dataclass(frozen=True)
class Ask:
    """Repeat a request until it is answered, and then call `Recovery.on_message`."""

    member: str | None
    """None stands for any trainer."""
    request: Message
    expect: type[Message]


Action = Outgoing | RecordMetrics | Release | Validate | WriteSample | Commit | Event


def departure_event(left: Left) -> Event:
    kind: EventKind = "kill" if left.crash else "leave"
    return Event(f"{left.member} {left.crash or 'left'}", kind, member=left.member)


class Regroup(Exception):
    """This generation cannot go on, and the next can. The text says why."""

    @property
    def event(self) -> Event:
        return Event(str(self), "warning")


class MemberLost(Regroup):
    """One that the generation needs has left, or else is silent."""

    def __init__(self, member: str, left: Left | None) -> None:
        self._event = departure_event(left) if left else Event(f"{member} is silent", "warning")
        super().__init__(self._event.text)

    @property
    def event(self) -> Event:
        return self._event


class GroupBroken(Regroup):
    """The trainers of `allreduce` mode have lost each other. It may be for good, so it is counted."""


class SkipBatch(Regroup):
    """The next generation makes the step again without this batch."""

    def __init__(self, number: int) -> None:
        super().__init__(f"batch {number} is not finite, and is skipped (train.skip_non_finite)")
        self.number = number
