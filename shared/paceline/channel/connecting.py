"""Opens a sender's connection, and keeps trying until the receiver is up."""

import asyncio
import logging
from contextlib import closing

from paceline.base.address import Address
from paceline.base.errors import InputError, MessageError
from paceline.channel.blocking_or_async import Deadline, Waiter
from paceline.channel.connection import STALL_SECONDS, Connection
from paceline.channel.handshake import WrongSecret, introduce
from paceline.channel.outgoing_connection import Outlet
from paceline.channel.peers import CONTROL_BYTES, RECEIVER
from paceline.channel.shared_ring import Ring
from paceline.wire.messages.channel import ChannelOpened, OpenChannel, PeerId
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import Declined

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_SHORTEST_ATTEMPT = 1.0


class Dialer:
    def __init__(self, sender: PeerId, secret: str | None, carrier: str) -> None:
        self._sender = sender
        self._secret = secret
        self._carrier = carrier

    async def dial(self, address: Address, receiver: PeerId, waiter: Waiter, deadline: Deadline) -> Outlet:
        name, pause = f"receiver {receiver!r} at tcp://{address}", _FIRST_PAUSE
        while True:
            seconds = max(deadline.left(STALL_SECONDS), _SHORTEST_ATTEMPT)
            try:
                outlet = await waiter.run(self._attempt(address, receiver, seconds))
            except WrongSecret:
                raise InputError(
                    f"{name} has another secret; give both ends the same `secret` or PACELINE_SECRET"
                ) from None
            except MessageError as error:
                raise InputError(
                    f"what answers for {name} is no Receiver ({error}); check the port"
                ) from None
            except OSError as error:
                cause = str(error) or "no answer"
            else:
                log.info("sending to %s over %s", name, outlet.carrier)
                return outlet
            if deadline.has_passed:
                raise TimeoutError(
                    f"could not connect to {name} within {deadline.seconds:g} s: {cause}. "
                    "Check that it runs and listens there, or allow more time."
                )
            if pause == _FIRST_PAUSE:
                log.info("waiting for %s: %s", name, cause)
            await waiter.sleep(deadline.left(pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _attempt(self, address: Address, receiver: PeerId, seconds: float) -> Outlet:
        async with asyncio.timeout(seconds):
            with closing(await Connection.open(address)) as connection:
                await introduce(connection, RECEIVER, self._secret)
                return await self._open(connection, receiver)

    async def _open(self, connection: Connection, receiver: PeerId) -> Outlet:
        ring = None if self._carrier == "tcp" else Ring()
        needs_ring = self._carrier == "shared memory"
        await connection.send(
            OpenChannel(sender=self._sender, ring=ring.ref if ring else None, needs_ring=needs_ring)
        )
        answer, _ = await connection.receive(limit=CONTROL_BYTES)
        match answer:
            case ChannelOpened():
                return Outlet(
                    receiver, connection.detach(), ring if answer.shared else None, answer.max_bytes
                )
            case Declined():
                raise ConnectionRefusedError(answer.reason)
            case Failed():
                raise InputError(f"receiver {receiver!r} refused this sender: {answer.cause}")
        raise MessageError(f"{type(answer).__name__} is out of place")
