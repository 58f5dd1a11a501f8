"""Network addresses, written HOST:PORT."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from paceline.base.errors import InputError

_EVERYWHERE = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}


class Address(NamedTuple):
    host: str
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(text if "://" in text else f"//{text}")
            return cls(parts.hostname or "127.0.0.1", parts.port or 0)
        except ValueError:
            raise InputError(f"{text!r} is not an address; write HOST:PORT, such as 127.0.0.1:7100") from None

    def advertised(self, advertise: str | None, toward: "Address | None" = None) -> "Address":
        """Where others reach a listener that is bound to this address.

        One on every interface gives a number, since a container's or a pod's name means nothing outside it.
        It chooses the interface that leads `toward` a host that the others reach too, such as their Redis.
        """
        if advertise:
            told = Address.parse(advertise)
            return Address(told.host, told.port or self.port)
        if family := _EVERYWHERE.get(self.host):
            return Address((toward and _leading_to(toward, family)) or _own_host(family), self.port)
        return self

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _leading_to(peer: Address, family: socket.AddressFamily) -> str | None:
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)  # It only chooses a route, and sends nothing.
        host: str = probe.getsockname()[0]
        return None if ip_address(host).is_loopback else host
    return None


def _own_host(family: socket.AddressFamily) -> str:
    """The address that this machine's name stands for, or else its first one."""
    import psutil

    are_up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    interfaces = psutil.net_if_addrs()
    hosts = [each.address for name in are_up for each in interfaces.get(name, ()) if each.family == family]
    hosts = [host for host in hosts if not (ip_address(host).is_loopback or ip_address(host).is_link_local)]
    if len(hosts) > 1:
        with suppress(OSError):
            named = {found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None, family)}
            hosts.sort(key=lambda host: host not in named)
    return hosts[0] if hosts else "127.0.0.1" if family == socket.AF_INET else "::1"
