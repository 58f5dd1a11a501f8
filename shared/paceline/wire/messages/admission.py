"""Whether a trainer or a shard computes the bits that its run expects. Until then it gets no work."""

from pydantic import Field

from paceline.base.values import FrozenModel
from paceline.wire.message import Message
from paceline.wire.messages.shards import Order
from paceline.wire.messages.training import JobPlan


class Arithmetic(FrozenModel):
    bits: dict[str, str] = Field(default_factory=dict)
    """Digests of known computations, by what to call them. Only these decide."""
    environment: dict[str, str] = Field(default_factory=dict)
    """The processor, the libraries and the variables under which they came about."""


class Admit(Order):
    """Make the known computations, and compare them. The answer is `Admitted`."""

    plan: JobPlan
    expected: Arithmetic
    batch: bytes = b""
    """The rows of the run's known batch."""


class Admitted(Message):
    """A member that has bits for which none are expected yet stays on trial, and is asked again."""

    arithmetic: Arithmetic
    problem: str | None = None
    """What differs, if it is left out."""


class ShutOut(Message):
    """It has computed wrongly, and gets no more work."""

    reason: str
