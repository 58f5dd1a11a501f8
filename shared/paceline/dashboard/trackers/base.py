"""What a tracker's client must do, and what it is told of the run."""

from pathlib import Path
from typing import NamedTuple, Protocol

from paceline.base.values import Json
from paceline.checkpoint.launch_record import State


class TrackedRun(NamedTuple):
    id: str
    """The same at every launch."""
    name: str
    settings: Json
    folder: Path | None
    """The run folder, if it is on this machine."""


class Tracker(Protocol):
    """Its methods block. After any exception it is closed, and a new one is made."""

    last_step: int
    """The last that the tracker had when this was made."""

    def __init__(self, project: str, run: TrackedRun) -> None: ...

    def send(self, lines: list[Json]) -> None: ...

    def close(self, state: State) -> None: ...
