"""`Receiver`: tensors from other processes."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Self

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.channel.blocking_or_async import BLOCKING, ON_LOOP, Deadline, Waiter, run_blocking
from paceline.channel.inbox import Inbox
from paceline.channel.listening_socket import listen
from paceline.channel.peers import CONNECT_SECONDS, Carrier, find_secret, parse_address
from paceline.channel.receive_loop import ReceiveLoop
from paceline.channel.receiver_thread import ReceiverThread
from paceline.channel.tensor_packing import Delivery, unpack
from paceline.channel.tls import listener_identity
from paceline.wire.messages.channel import PeerId


class Receiver(Iterator[Delivery], AsyncIterator[Delivery]):
    """Hands out the messages of any number of `Sender`s from one bounded queue, each sender's in order.

        with paceline.Receiver("tcp://127.0.0.1:7100") as receiver:
            receiver.wait(2)
            for sender, tensors, meta in receiver:  # until both have closed
                ...

    Any number of threads and tasks may share one. Each method that waits has an `_async` form.

    It listens from the moment that it is made; port 0 takes any free one, which `address` then names. Beyond
    loopback it needs a `secret`, which defaults to PACELINE_SECRET. The queue holds up to `max_messages` and
    `max_bytes`, and senders wait while it is full. A single message over `max_bytes` is refused.
    """

    def __init__(
        self,
        address: str = "tcp://127.0.0.1:0",
        *,
        secret: str | None = None,
        max_messages: int = 1024,
        max_bytes: int = 1 << 30,
    ) -> None:
        inbox = Inbox(_check_count("max_messages", max_messages), _check_count("max_bytes", max_bytes))
        secret, tls = find_secret(secret), listener_identity()
        listening = listen(parse_address(address), secret)
        self.address = f"tcp://{Address(*listening.getsockname()[:2]).advertised(None)}"
        self._inbox = inbox
        self._reader = ReceiveLoop(inbox)
        self._thread = ReceiverThread(listening, secret, tls, self._reader)
        weakref.finalize(self, self._thread.begin_stopping).atexit = False

    @property
    def carriers(self) -> dict[PeerId, Carrier]:
        """The carrier from each sender that has connected so far."""
        return self._inbox.carriers.copy()

    @property
    def queued(self) -> int:
        """How many messages, and losses of senders, are ready to be handed out."""
        return len(self._inbox)

    def wait(self, senders: int, *, blocking: bool = True, timeout: float = CONNECT_SECONDS) -> bool:
        """Expect this many senders, and tell whether they have all connected.

        If `blocking`, it waits until they have, or raises `TimeoutError`. Either way, the stream of messages
        now has an end: when that many have connected, and all have gone.
        """
        if blocking:
            run_blocking(self._wait(senders, BLOCKING, Deadline(timeout)))
        else:
            self._reader.expect(_check_count("senders", senders))
        return len(self._inbox.carriers) >= senders

    async def wait_async(self, senders: int, *, timeout: float = CONNECT_SECONDS) -> None:
        await self._wait(senders, ON_LOOP, Deadline(timeout))

    def receive(self, *, timeout: float | None = None) -> Delivery:
        """The next message. Raises `PeerLost` once for each sender that dies, and `EOFError` at the end.

        With no `timeout` it waits as long as any sender is connected, and a minute while none is.
        """
        return run_blocking(self._receive(BLOCKING, timeout))

    async def receive_async(self, *, timeout: float | None = None) -> Delivery:
        """Cancelling it loses no message."""
        return await self._receive(ON_LOOP, timeout)

    def close(self) -> None:
        """Stop listening, and tell every sender. What is already in the queue can still be received."""
        self._thread.stop()

    async def close_async(self) -> None:
        await asyncio.to_thread(self.close)

    def __next__(self) -> Delivery:
        try:
            return self.receive()
        except EOFError:
            raise StopIteration from None

    async def __anext__(self) -> Delivery:
        try:
            return await self.receive_async()
        except EOFError:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    async def _wait(self, senders: int, waiter: Waiter, deadline: Deadline) -> None:
        self._reader.expect(_check_count("senders", senders))
        while True:
            joined = self._reader.joined  # Before the count, so that no sender slips in between.
            if len(connected := self.carriers) >= senders:
                return
            if self._reader.is_closed:
                raise EOFError("the Receiver is closed")
            if deadline.has_passed:
                raise TimeoutError(
                    f"{len(connected)} of {senders} senders connected to {self.address} within "
                    f"{deadline.seconds:g} s: {list(connected)}. Start the others with that address and "
                    "the same secret, or allow more time."
                )
            await waiter.until(joined, deadline.left())

    async def _receive(self, waiter: Waiter, timeout: float | None) -> Delivery:
        deadline, no_senders = Deadline(timeout), None
        while not (message := self._reader.take()):
            if deadline.has_passed:
                raise TimeoutError(f"no message came to {self.address} within {deadline.seconds:g} s")
            if timeout is not None or self._inbox.connected:
                no_senders = None
            elif (no_senders := no_senders or Deadline(CONNECT_SECONDS)).has_passed:
                raise TimeoutError(
                    f"no sender has been connected to {self.address} for {CONNECT_SECONDS:g} s. Call "
                    "`wait(senders)` to end the stream when they have closed, or pass a longer `timeout`."
                )
            await self._reader.wait(waiter, (no_senders or deadline).left(1.0))
        return unpack(message)


def _check_count(name: str, value: int) -> int:
    if not isinstance(value, int) or not 1 <= value < 2**63:
        raise InputError(f"`{name}` must be a whole number of at least 1, not {value!r}")
    return value
