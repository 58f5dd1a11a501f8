"""Chooses the network interface on which ranks listen."""

import os
import socket
from contextlib import suppress

import psutil

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.service.options import ServeOptions


def choose_interface(options: ServeOptions) -> None:
    """Ranks listen on loopback, unless `--listen`, torchrun or the back ends' own variables say otherwise."""
    if options.listen:
        host = Address.parse(options.listen).advertised(options.advertise).host
    else:
        host = os.environ.get("MASTER_ADDR", "127.0.0.1")
    name = _interface_towards(host)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def _interface_towards(host: str) -> str:
    """Connecting a datagram socket only picks a route, and sends nothing."""
    with suppress(OSError, StopIteration):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own = probe.getsockname()[0]
        interfaces = psutil.net_if_addrs().items()
        return next(name for name, addresses in interfaces if any(each.address == own for each in addresses))
    raise InputError(f"no network interface here leads to {host}; change --listen or --advertise")
