"""Between the coordinator and the workers of a script, which pace themselves once their group stands."""

from typing import Literal

from paceline.base.values import Json
from paceline.wire.message import Message
from paceline.wire.messages.model import Described
from paceline.wire.messages.shards import Order, Position, Report

ScriptPhase = Literal["training", "waiting", "broken", "disagreed", "after the loop", "ended"]


class DescribeScript(Message):
    """Asks a worker what its script trains. The answer is `ScriptDescribed`."""


class ScriptDescribed(Message):
    job: Json
    """With the script's own settings."""
    model: Described
    files: dict[str, bytes]


class Steer(Order):
    """What to do at the next boundary between two steps. The answer is `ScriptStatus`."""

    request: Literal["train", "checkpoint", "pause", "stop"]


class ScriptStatus(Report):
    phase: ScriptPhase
    position: Position
    saved_step: int
    wrong: tuple[tuple[str, ...], int] | None = None
    """The workers that an audit has found wrong, and the batch."""
    summary: Json | None = None
    """From the main worker, once its script has ended."""
