"""How a `ParamClient` finds the shards, and how its calls travel. What they ask for is in `table_calls`.

A client has one call open at a time with each shard, and numbers its calls. So a shard needs to remember
only each caller's last call in order to run none twice.
"""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from paceline.wire.message import Message
from paceline.wire.messages.parameters import SegmentRef
from paceline.wire.messages.shards import Endpoint, ShardSlot

MAX_PAYLOAD_BYTES = 2 << 30
"""The most that one call may carry to one shard, or ask from it."""
NO_RECORD = "found no record of the table in Redis"
"""Why a table is lost, if a shard does not know it."""

Size = Annotated[int, Field(ge=0, le=MAX_PAYLOAD_BYTES)]
ByteRange = tuple[NonNegativeInt, NonNegativeInt]
"""The start and the stop of some bytes."""
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class AskSeat(Message):
    """Asks a params member, through its inbox, which shard it is. The answer is `SeatHeld`."""


class SeatHeld(Message):
    endpoint: Endpoint
    seat: ShardSlot | None
    """None in a job's spare."""
    in_job: bool


class Window(Message):
    """On a direct connection, offers shared memory for payloads, or none. The answer does the same."""

    memory: SegmentRef | None


class Sequenced(Message):
    line: str = Field(default="", max_length=256)
    """The caller's id. A client has one for each shard."""
    serial: NonNegativeInt = 0
    patience: Seconds = 1.0
    """If the call takes longer than this, the answer is `Working`."""


class Call(Sequenced):
    """Unless it says otherwise, its answer is a plain `Outcome`."""

    shard: NonNegativeInt = 0
    shards: NonNegativeInt = 1
    """The shard that the caller believes it is calling. Any other declines."""
    heard: tuple[str, ...] = ()
    """The tables of which the caller knows that this process restored them."""
    newcomer: bool = False
    """The caller has known no other process as this shard."""
    size: Size = 0
    data: bytes = b""
    """On the bus, the end of the payload. On a direct connection the payload follows the message."""
    shared: ByteRange | None = None
    """Or else, it lies there in the sender's window."""


class CallPiece(Sequenced):
    """On the bus, a part of the payload of the call that follows. The answer is `Accepted`."""

    size: Size
    offset: NonNegativeInt
    data: bytes


class AskAgain(Sequenced):
    """Asks for the answer to a call that was `Working` or, on the bus, for its payload from `offset` on."""

    offset: NonNegativeInt = 0


class Working(Message):
    pass


class Outcome(Message):
    size: NonNegativeInt = 0
    data: bytes = b""
    """On the bus, a piece of the payload. On a direct connection the payload follows the message."""
    shared: ByteRange | None = None
    """Or else, it lies there in the sender's window."""


class Restarted(Message):
    """In place of an outcome: the shard has restarted since the table was filled, and did nothing."""

    table: str
    folders: tuple[str, ...] = ()
    """What it restored its part from."""
    lost: str | None = None
    """Why it could not."""


class Goodbye(Call):
    """The caller is leaving, and the shard may forget what it kept for it."""


class Letter(Sequenced):
    """A message to another client's inbox. The answer is `LetterAnswered`."""

    sender: str
    kind: str
    body: bytes
    """A msgpack value."""


class LetterAnswered(Message):
    body: bytes
