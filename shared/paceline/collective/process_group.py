"""torch.distributed's process group for one generation. It blocks, and runs on the recipe's thread.

A collective whose peer is frozen cannot be interrupted under gloo. So its thread is left behind, with its
replica, and every collective names its group: one that wakes up late must not stray into the next.
"""

import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil
import torch
from torch import distributed
from torch.distributed import distributed_c10d

from paceline.base.address import Address
from paceline.base.errors import InputError, PeerFault
from paceline.collective.redis_store import BusStore
from paceline.config.train import check_group_device
from paceline.service.options import ServeOptions

_CONNECTING = timedelta(seconds=30)
_COLLECTIVE = timedelta(hours=12)
"""The coordinator knows who is alive, and a rank that is may take any time."""
_NETWORK_FAULT = re.compile(r"gloo|NCCL|Connection (closed|reset|refused)")

_forming = threading.Lock()


def form(store: BusStore, rank: int, size: int, device: torch.device) -> distributed.ProcessGroup:
    check_group_device(device.type)
    if device.type == "cuda" and int(os.environ.get("LOCAL_RANK", 0)) >= torch.cuda.device_count():
        raise InputError(
            f"each rank needs a GPU of its own, and this machine has {torch.cuda.device_count()}. "
            "Lower replicas.trainer, or set another train.mode."
        )
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # Else a peer's death ends this process.
    with _forming, network_faults():
        if distributed.is_initialized():
            leave = (
                distributed_c10d._abort_process_group
                if device.type == "cuda"
                else distributed.destroy_process_group
            )
            leave()
        # The count names the store's keys, and a failed attempt has raised it.
        distributed_c10d._world.group_count = 0
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_CONNECTING)
        group = distributed.group.WORLD
        assert group
        group.set_timeout(_COLLECTIVE)
        return group


@contextmanager
def network_faults() -> Iterator[None]:
    """gloo raises a plain RuntimeError, from within the recipe's own backward pass."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or _NETWORK_FAULT.search(str(error)):
            raise PeerFault(str(error).partition("\n")[0][:300]) from None
        raise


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
