"""`Sender`: tensors to other processes."""

import os
import secrets
import socket
from typing import Literal, Self

import torch

from paceline.base.errors import InputError, suggest
from paceline.channel.blocking_or_async import BLOCKING, ON_LOOP, Deadline, Waiter, run_blocking
from paceline.channel.connecting import Connector
from paceline.channel.outgoing_connection import OutgoingConnection
from paceline.channel.peers import CONNECT_SECONDS, Carrier, PeerLost, find_secret, parse_address
from paceline.wire.messages.channel import PeerId

_CARRIERS = ("auto", "tcp", "shared memory")
_LONGEST_ID = 256


class Sender:
    """Sends messages of any number of tensors to any number of `Receiver`s.

        with paceline.Sender("actor-0") as sender:
            sender.connect("tcp://127.0.0.1:7100", "learner")
            sender.send("learner", observations, rewards, meta={"episode": 7})

    Any number of threads and tasks may share one. Each method that waits has an `_async` form.

    `id` is what receivers know this sender as. `secret` defaults to PACELINE_SECRET. The `carrier` "auto" is
    shared memory wherever a receiver can open it, and TCP elsewhere; the other two insist.
    """

    def __init__(
        self,
        id: PeerId | None = None,
        *,
        secret: str | None = None,
        carrier: Carrier | Literal["auto"] = "auto",
    ) -> None:
        if carrier not in _CARRIERS:
            raise InputError(f"there is no carrier {carrier!r}. {suggest(str(carrier), _CARRIERS)}")
        default_id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.id = default_id if id is None else _check_id(id)
        self._connector = Connector(self.id, find_secret(secret), carrier)
        self._connections: dict[PeerId, OutgoingConnection] = {}
        self._is_closed = self._is_disconnected = False

    @property
    def carriers(self) -> dict[PeerId, Carrier]:
        """The carrier to each receiver."""
        return {receiver: outgoing.carrier for receiver, outgoing in self._connections.copy().items()}

    def connect(self, address: str, id: PeerId, *, timeout: float = CONNECT_SECONDS) -> None:
        """Connect to the receiver at `tcp://HOST:PORT`, trying until it is up, and call it `id` from now on.

        The id of a receiver that was lost may be used again.
        """
        run_blocking(self._connect(address, id, BLOCKING, timeout))

    async def connect_async(self, address: str, id: PeerId, *, timeout: float = CONNECT_SECONDS) -> None:
        await self._connect(address, id, ON_LOOP, timeout)

    def send(
        self, to: PeerId, *tensors: torch.Tensor, meta: object = None, timeout: float | None = None
    ) -> None:
        """Send one message. The tensors may be changed as soon as this returns.

        It waits while the receiver's queue is full, and raises `PeerLost` if the receiver has gone.
        """
        outgoing = self._connection_to(to)
        run_blocking(outgoing.send(outgoing.packer.pack(tensors, meta), BLOCKING, Deadline(timeout)))

    async def send_async(
        self, to: PeerId, *tensors: torch.Tensor, meta: object = None, timeout: float | None = None
    ) -> None:
        outgoing = self._connection_to(to)
        await outgoing.send(outgoing.packer.pack(tensors, meta), ON_LOOP, Deadline(timeout))

    def close(self, *, timeout: float | None = None) -> None:
        """Return once every message is in its receiver's queue, or raise `PeerLost` if one is not."""
        run_blocking(self._close(BLOCKING, Deadline(timeout)))

    async def close_async(self, *, timeout: float | None = None) -> None:
        await self._close(ON_LOOP, Deadline(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """An exception disconnects at once, so that no receiver takes half of a stream for the whole."""
        self._abort() if failure else self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._abort() if failure else await self.close_async()

    async def _connect(self, address: str, id: PeerId, waiter: Waiter, timeout: float) -> None:
        target = parse_address(address)
        if not target.port:
            raise InputError(f"{address!r} has no port; use the receiver's `address`")
        if earlier := self._connections.get(_check_id(id)):
            await earlier.check_for_loss(waiter)
        self._check_unused(id)
        if earlier:
            await earlier.finish_closing(waiter, Deadline(timeout))
        outgoing = await self._connector.connect(target, id, waiter, Deadline(timeout))
        try:
            self._check_unused(id)  # Another thread or task may have been quicker.
        except InputError:
            outgoing.abort()
            raise
        self._connections[id] = outgoing

    async def _close(self, waiter: Waiter, deadline: Deadline) -> None:
        if self._is_disconnected:
            return
        self._is_closed = True
        connections, losses = list(self._connections.values()), []
        try:
            for outgoing in connections:
                await outgoing.begin_closing(waiter, deadline)
            for outgoing in connections:
                try:
                    await outgoing.finish_closing(waiter, deadline)
                except PeerLost as loss:
                    losses.append(loss)
        finally:
            self._abort()
        if losses:
            raise PeerLost.of(losses[0].peer, "\n".join(map(str, losses)))

    def _abort(self) -> None:
        self._is_closed = self._is_disconnected = True
        for outgoing in list(self._connections.values()):
            outgoing.abort()

    def _connection_to(self, receiver: PeerId) -> OutgoingConnection:
        self._check_open()
        if receiver not in self._connections:
            raise InputError(
                f"there is no receiver {receiver!r:.60} among {list(self._connections)}; "
                "`connect(address, id)` first, and then `send(id, *tensors)`"
            )
        return self._connections[receiver]

    def _check_unused(self, receiver: PeerId) -> None:
        self._check_open()
        if receiver in self._connections and not self._connections[receiver].problem:
            raise InputError(f"receiver {receiver!r} is already connected; give each one an id of its own")

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("this Sender is closed; make a new one")


def _check_id(id: PeerId) -> PeerId:
    if (type(id) is int and abs(id) < 2**63) or (isinstance(id, str) and len(id) <= _LONGEST_ID):
        return id
    raise InputError(f"an id is an int or a string of up to {_LONGEST_ID} characters, not {id!r:.60}")
