"""The listening socket of a shard or a receiver. Beyond loopback there is none without a secret."""

import socket
from ipaddress import ip_address

from paceline.base.address import Address
from paceline.base.errors import InputError


def listen(address: Address, secret: str | None) -> socket.socket:
    try:
        family, _, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        if not secret and not ip_address(target[0]).is_loopback:
            raise InputError(
                f"listening on {address.host}, beyond loopback, needs a secret; "
                "set PACELINE_SECRET to the same long random string at both ends"
            )
        listening = socket.create_server(target, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(
            f"cannot listen on {address}: {error.strerror}. "
            "Use an address of this machine, with another port or with 0 for any free one."
        ) from None
    listening.setblocking(False)
    return listening
