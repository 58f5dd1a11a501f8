import random
import socket
from contextlib import suppress

_UNUSED_PORTS = iter(random.SystemRandom().sample(range(10_000, 20_000), 500))


def free_port():
    """Below those that the system hands out, one of which any process could get before it is used."""
    for port in _UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
