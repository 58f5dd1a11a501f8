"""Between trainers and shards, on any carrier. Offsets are in bytes, from the start of the shard's part."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from paceline.base.values import FrozenModel
from paceline.wire.array import Array
from paceline.wire.message import Generation, Message

PIECE_BYTES = (1 << 20) - 1024
"""The most data in one message on the bus. Redis moves larger values at half the speed."""


class SegmentRef(FrozenModel):
    """Shared memory, as a descriptor that a process holds open."""

    pid: int
    descriptor: int
    name: str


class Challenge(Message):
    """A shard's first message on a direct connection."""

    member: str
    nonce: bytes


class Proof(Message):
    """Each end of a direct connection proves the secret, the caller first."""

    mac: bytes
    nonce: bytes = b""


class Request(Message):
    generation: Generation
    step: NonNegativeInt = 0
    """How many steps the weights in question have taken."""


class Share(Request):
    """Asks for the shard's weights as shared memory, and offers the trainer's gradients likewise."""

    gradients: SegmentRef


class Shared(Message):
    weights: SegmentRef | None
    """None if the two have no memory in common."""


class Pull(Request):
    """The answer is `Pulled`."""

    start: NonNegativeInt
    stop: NonNegativeInt
    averaged: bool = False
    """Asks for the moving average, and not the weights."""


class Pulled(Message):
    data: bytes = b""
    """On the bus. On a direct connection the bytes follow the message."""
    version: NonNegativeInt = 0
    """How many batches were in the weights when the reading began."""


class PullRows(Request):
    """Reads a job's sparse table, and changes nothing. The answer is `PulledRows`."""

    table: str
    keys: Array
    training: bool = False
    """A key with no row then reads as the row that it would get, and not as zeros."""


class PulledRows(Message):
    values: Array


class PullChanges(Request):
    """In `geo` mode, asks for the rows that have changed since a step. The answer is `PulledChanges`."""

    table: str
    since: NonNegativeInt


class PulledChanges(Message):
    keys: Array | None = None
    """None if the shard cannot tell, and any row may have changed."""
    values: Array | None = None


class PushedRows(FrozenModel):
    """For n keys in uint64: their gradients, shows and clicks, in float32."""

    keys: Array
    values: Array
    shows: Array
    clicks: Array


class Upload(Request):
    """A piece of the bytes for a `Push` that names the same `upload`. A later piece overwrites an earlier."""

    upload: str
    offset: NonNegativeInt
    data: bytes = b""
    """On the bus. On a direct connection the bytes follow the message."""


class Write(Request):
    """A piece of the model's first values."""

    offset: NonNegativeInt
    data: bytes


class Push(Request):
    """One batch's gradients and buffers. They follow the message, unless they were uploaded or are shared."""

    index: NonNegativeInt = 0
    count: PositiveInt = 1
    weight: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    unused: tuple[str, ...] = ()
    """The parameters that got no gradient."""
    rows: dict[str, PushedRows] = Field(default_factory=dict)
    """By sparse table, for this shard's keys."""
    upload: str | None = None
    shared: bool = False
    narrow: Literal["bfloat16", "float16"] | None = None
    """What the float32 parameters were rounded to."""
    version: NonNegativeInt | None = None
    """In `async` mode, how many batches were in the weights that were read. `index` then names the push."""

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index >= self.count and self.version is None:
            raise ValueError(f"there is no batch {self.index} of {self.count}")
        return self


class Accepted(Message):
    pass


class Declined(Message):
    reason: str
