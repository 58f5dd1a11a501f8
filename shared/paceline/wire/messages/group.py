"""Forming the group of trainers in `allreduce` mode. Once it stands, each rank takes a shard's orders too."""

from pydantic import Field, NonNegativeInt, PositiveInt

from paceline.wire.message import Generation, Message
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Apply, Position, ShardSlot
from paceline.wire.messages.training import JobPlan


class Muster(Message):
    """Leave any group, refuse older generations, and say what you hold. The answer is `Mustered`."""

    generation: Generation


class Mustered(Message):
    rank: NonNegativeInt | None = None
    world: PositiveInt | None = None
    """As torchrun has set them. A script's main worker has rank 0."""
    seat: ShardSlot | None = None
    """Which run's state it holds whole, if any, and in which generation that was last loaded."""
    position: Position = Field(default_factory=Position)
    last_apply: Apply | None = None
    has_gradient: bool = False
    """Whether it holds the next step's, and so could take that step's `Apply`."""
    is_within_step: bool = False
    """A script can then neither send its state nor take another."""


class Join(Message):
    """Form the plan's group, with the state at `position`. The answer is `Joined`."""

    plan: JobPlan
    coordinator: str
    position: Position
    stored: Stored | None
    """With it, every rank loads this. Otherwise the first rank sends its state to `receivers`."""
    seat: ShardSlot = Field(default_factory=ShardSlot)
    receivers: tuple[str, ...] = ()
    last_apply: Apply | None = None
    """For a rank that is no receiver, and has missed it."""


class Joined(Message):
    problem: str | None = None
    """Why the group did not form this time."""
    damage: str | None = None
    """How the checkpoint failed its check."""
