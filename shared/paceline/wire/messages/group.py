"""Forming the group of trainers in `allreduce` mode. Once it stands, each rank takes a shard's orders too."""

from pydantic import NonNegativeInt, PositiveInt

from paceline.wire.message import Message
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Position
from paceline.wire.messages.training import JobPlan


class Muster(Message):
    """Asks a trainer how it was started. The answer is `Mustered`."""


class Mustered(Message):
    rank: NonNegativeInt | None = None
    world: PositiveInt | None = None
    """As torchrun has set them."""


class Join(Message):
    """Leave any earlier group, and form the plan's. The answer is `Joined`."""

    plan: JobPlan
    coordinator: str
    position: Position
    stored: Stored | None


class Joined(Message):
    problem: str | None = None
    """Why the group did not form this time."""
    damage: str | None = None
    """How the checkpoint failed its check."""
