"""How the two ends of a channel name, reach and lose each other."""

import os
from typing import Literal

from paceline.base.address import Address
from paceline.base.errors import InputError, PacelineError
from paceline.wire.messages.channel import PeerId
from paceline.wire.messages.shards import Endpoint

Carrier = Literal["tcp", "shared memory"]

CONNECT_SECONDS = 60.0
"""How long one end waits for the other to come up, unless it is told otherwise."""
CONTROL_BYTES = 4096
"""The limit of every frame but the header of a user's message."""
RECEIVER = Endpoint(member="receiver", address="", token="channel")
"""What every receiver is in the handshake, where only the secret tells them apart."""


class PeerLost(PacelineError, ConnectionError):
    """One peer died, fell silent or broke off. The connections to all others go on."""

    peer: PeerId

    @classmethod
    def of(cls, peer: PeerId, cause: str) -> "PeerLost":
        error = cls(cause)
        error.peer = peer
        return error


def parse_address(text: str) -> Address:
    if not isinstance(text, str) or not text.startswith("tcp://"):
        raise InputError(f"{text!r} is not an address; write tcp://HOST:PORT, such as tcp://127.0.0.1:7100")
    return Address.parse(text)


def find_secret(given: str | None) -> str | None:
    return given or os.environ.get("PACELINE_SECRET") or None
