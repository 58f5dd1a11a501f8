"""The base of all messages."""

from typing import Annotated, NamedTuple

from pydantic import Field

from paceline.base.values import FrozenModel

Generation = Annotated[int, Field(ge=0, lt=2**31)]


class Message(FrozenModel):
    """Something that one process tells another. Its class name is its `type` on the wire."""


class Outgoing(NamedTuple):
    """A message that a state machine wants sent, and the stream to send it to."""

    to: str
    message: Message
