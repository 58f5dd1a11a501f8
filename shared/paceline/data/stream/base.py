"""What every endless source does."""

from typing import Any, NamedTuple, Protocol

from paceline.data.formats.base import File
from paceline.data.records import Block

WAY_ON = "To go on without them, start a new run with train.init_from."


class Polled(NamedTuple):
    """Some consecutive records."""

    file: File
    block: Block
    taken: int
    """How many, with those that the settings filter out."""
    position: Any
    """After the last."""
    time: float | None
    """When the last arrived, if the source knows."""


class EndlessSource(Protocol):
    poll_seconds: float

    def start(self) -> Any:
        """The position at which a new run begins."""

    def poll(self, position: Any, most: int) -> Polled | None:
        """The next records, without waiting. A position is always followed by the same ones."""

    def close(self) -> None: ...
