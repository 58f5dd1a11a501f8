"""The ranks of one generation, and the moving of bytes among them, by gloo and on GPUs by NCCL.

gloo cannot be interrupted while it waits for a frozen peer. So all waiting is done on a thread of the group's
own, which is left behind when the group is closed, and the caller goes on with its model. NCCL is set not to
block, so that it can be aborted.
"""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from datetime import timedelta
from typing import Any, TypeVar

import msgpack
import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore, Store

from paceline.base.errors import PeerFault
from paceline.collective.redis_store import BusStore

T = TypeVar("T")
ByRank = Mapping[int, torch.Tensor]

_CONNECTING = timedelta(seconds=30)
_WAITING = timedelta(hours=12)
"""The coordinator knows who is alive, and a rank that is may take any time."""
_POLL_SECONDS = 1e-4
_HEAD_BYTES = 2048


class Group:
    """Its methods block, and raise PeerFault once a peer is lost or the group is closed."""

    def __init__(self, store: Store | None, rank: int, size: int) -> None:
        """A group of one needs no store."""
        self.rank, self.size = rank, size
        self._store: Any = store
        self.peers = [each for each in range(size) if each != rank]
        self._gloo: Any = None
        self._nccl: Any = None
        self._closed: Future[Any] = Future()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="group", daemon=True)
        self._thread.start()

    def connect(self, device: torch.device) -> None:
        def connect() -> None:
            self._gloo = distributed.ProcessGroupGloo(self._store, self.rank, self.size, _CONNECTING)
            self._gloo.set_timeout(_WAITING)

        if self.peers:
            self._run(connect)
            if device.type == "cuda":
                self._connect_gpus(device)

    @property
    def is_closed(self) -> bool:
        return self._closed.done()

    def close(self) -> None:
        """From any thread, at once."""
        try:
            self._closed.set_result(None)
        except InvalidStateError:
            return
        if isinstance(self._store, BusStore):
            self._store.is_closed = True
        self._calls.put(None)
        if self._nccl:
            threading.Thread(target=self._nccl.abort, name="abort", daemon=True).start()

    def wait_closed(self, seconds: float) -> None:
        """A process aborts if Python ends while gloo is closing."""
        self._thread.join(seconds)

    def all_gather(self, own: bytes) -> list[bytes]:
        """Every rank's bytes, which are equally many. It is a barrier too."""
        if not self.peers:
            return [own]
        gathered = [torch.frombuffer(bytearray(own), dtype=torch.uint8) for _ in range(self.size)]
        self._run(lambda: self._gloo.allgather([gathered], [gathered[self.rank].clone()]).wait())
        return [each.numpy().tobytes() for each in gathered]

    def all_gather_values(self, own: Any) -> list[Any]:
        """Every rank's value, which msgpack can encode. Short ones take a single round."""
        if not self.peers:
            return [own]
        packed = msgpack.packb(own)
        heads = self.all_gather(len(packed).to_bytes(8) + packed[:_HEAD_BYTES].ljust(_HEAD_BYTES))
        sizes = [int.from_bytes(head[:8]) for head in heads]
        rest = max(sizes) - _HEAD_BYTES
        tails = self.all_gather(packed[_HEAD_BYTES:].ljust(rest)) if rest > 0 else [b""] * self.size
        return [
            msgpack.unpackb((head[8:] + tail)[:size])
            for head, tail, size in zip(heads, tails, sizes, strict=True)
        ]

    def exchange(self, outgoing: ByRank, incoming: ByRank) -> None:
        """Bytes on the CPU. Only the ranks that send or receive take part."""

        def exchange() -> None:
            receipts = [self._gloo.recv([into], peer, 0) for peer, into in incoming.items() if len(into)]
            sends = [self._gloo.send([data], peer, 0) for peer, data in outgoing.items() if len(data)]
            for work in (*receipts, *sends):
                work.wait(_WAITING)

        self._run(exchange)

    def all_to_all(self, outgoing: ByRank, incoming: ByRank, device: torch.device) -> None:
        """Bytes on `device`. Every rank takes part."""
        if device.type == "cpu":
            self.exchange(outgoing, incoming)
        elif self._nccl:
            nothing = torch.empty(0, dtype=torch.uint8, device=device)
            sides = [[side.get(rank, nothing) for rank in range(self.size)] for side in (incoming, outgoing)]
            torch.cuda.synchronize(device)
            self._run(lambda: self._all_to_all_on_gpus(sides, device))
        else:
            arrived = {peer: torch.empty_like(into, device="cpu") for peer, into in incoming.items()}
            self.exchange({peer: data.cpu() for peer, data in outgoing.items()}, arrived)
            for peer, into in incoming.items():
                into.copy_(arrived[peer])

    def _connect_gpus(self, device: torch.device) -> None:
        """NCCL refuses two ranks on one GPU. Their bytes then go through the CPU."""
        gpus = self.all_gather(str(torch.cuda.get_device_properties(device).uuid).encode().ljust(64))
        if len(set(gpus)) == self.size:
            options: Any = distributed.ProcessGroupNCCL.Options()
            options.config.blocking, options._timeout = 0, _WAITING
            store = PrefixStore("nccl", self._store)
            self._nccl = distributed.ProcessGroupNCCL(store, self.rank, self.size, options)

    def _all_to_all_on_gpus(self, sides: list[list[torch.Tensor]], device: torch.device) -> None:
        with torch.cuda.device(device):
            work = self._nccl.alltoall(*sides)
            while not (work.is_completed() or self._closed.done()):
                time.sleep(_POLL_SECONDS)
            if self._closed.done():
                raise RuntimeError("the group was closed")
            work.wait()

    def _run(self, call: Callable[[], T]) -> T:
        done: Future[T] = Future()
        self._calls.put((call, done))
        wait([done, self._closed], return_when=FIRST_COMPLETED)
        if not done.done():
            raise PeerFault("the group was closed")
        return done.result()

    def _serve(self) -> None:
        while entry := self._calls.get():
            call, done = entry
            try:
                done.set_result(call())
            except Exception as error:
                done.set_exception(PeerFault(str(error).partition("\n")[0][:300]))
            del entry, call, done
        self._gloo = None  # Its connections close, which ends the waits of peers.
