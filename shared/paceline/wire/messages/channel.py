"""Between a `Sender` and a `Receiver`, on a direct connection whose ends have proved the secret."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from paceline.config.tensor_spec import Dtype
from paceline.wire.message import Message
from paceline.wire.messages.parameters import SegmentRef

PeerId = int | str
Shape = tuple[Annotated[int, Field(ge=0, lt=2**63)], ...]


class StartTls(Message):
    """The first message of a listener that uses TLS, a shard's too. `Challenge` follows, within TLS."""

    member: str


class OpenChannel(Message):
    """The answer is `ChannelOpened`, `Declined` if asking again may help, or `Failed`."""

    sender: PeerId
    ring: SegmentRef | None = None
    """Memory through which the sender offers to pass large tensors."""
    needs_ring: bool = False


class ChannelOpened(Message):
    max_bytes: PositiveInt
    shared: bool


class Parcel(Message):
    """One message of the user's. Its meta and its tensors' bytes, end to end, are the payload or pieces."""

    tensors: tuple[tuple[Dtype, Shape], ...] = ()
    meta_size: NonNegativeInt = 0
    """Of msgpack, or 0 for none."""
    shared: bool = False
    padding: bytes = b""


class ParcelPiece(Message):
    """The next bytes of a shared parcel lie in the ring. The answer is `PieceCopied`."""

    offset: NonNegativeInt
    size: PositiveInt


class PieceCopied(Message):
    pass


class ReceiverAlive(Message):
    """Tells a sender that may be waiting that the receiver is only slow."""


class CloseChannel(Message):
    """A sender's last message. The answer is `ChannelClosed`."""


class ChannelClosed(Message):
    """A receiver's last message, which it also says unasked when it closes or refuses a frame."""

    parcels: NonNegativeInt
    """How many of this sender's have entered the queue."""
    problem: str | None = None
