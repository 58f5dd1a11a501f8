"""Opens a sender's connection, and keeps trying until the receiver is up."""

import asyncio
import logging
from contextlib import closing
from functools import cache, partial

from tenacity import AsyncRetrying

from paceline.base.address import Address
from paceline.base.errors import InputError, MessageError
from paceline.base.retries import retry_policy
from paceline.channel.blocking_or_async import Deadline, Waiter
from paceline.channel.connection import STALL_SECONDS, Connection
from paceline.channel.handshake import WrongSecret, authenticate_to_listener
from paceline.channel.outgoing_connection import OutgoingConnection
from paceline.channel.peers import CONTROL_BYTES, RECEIVER
from paceline.channel.shared_ring import SharedRing
from paceline.wire.messages.channel import ChannelOpened, OpenChannel, PeerId
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import Declined

log = logging.getLogger(__name__)

_SHORTEST_ATTEMPT = 1.0


class Connector:
    def __init__(self, sender: PeerId, secret: str | None, carrier: str) -> None:
        self._sender = sender
        self._secret = secret
        self._carrier = carrier

    async def connect(
        self, address: Address, receiver: PeerId, waiter: Waiter, deadline: Deadline
    ) -> OutgoingConnection:
        name = f"receiver {receiver!r} at tcp://{address}"
        log_once = cache(partial(log.info, "waiting for %s: %s", name))
        policy = retry_policy(
            OSError,
            first_pause=0.01,
            longest_pause=0.25,
            give_up_after=deadline.seconds,
            on_failure=lambda error, _: log_once(str(error) or "no answer"),
        )
        try:
            async for attempt in AsyncRetrying(lambda pause: waiter.sleep(deadline.left(pause)), **policy):
                with attempt:
                    connection = await waiter.run(self._attempt(address, receiver, deadline))
        except WrongSecret:
            raise InputError(
                f"{name} has another secret; give both ends the same `secret` or PACELINE_SECRET"
            ) from None
        except MessageError as error:
            raise InputError(f"what answers for {name} is no Receiver ({error}); check the port") from None
        except OSError as error:
            raise TimeoutError(
                f"could not connect to {name} within {deadline.seconds:g} s: {str(error) or 'no answer'}. "
                "Check that it runs and listens there, or allow more time."
            ) from None
        log.info("sending to %s over %s", name, connection.carrier)
        return connection

    async def _attempt(self, address: Address, receiver: PeerId, deadline: Deadline) -> OutgoingConnection:
        async with asyncio.timeout(max(deadline.left(STALL_SECONDS), _SHORTEST_ATTEMPT)):
            with closing(await Connection.open(address)) as connection:
                await authenticate_to_listener(connection, RECEIVER, self._secret)
                return await self._open(connection, receiver)

    async def _open(self, connection: Connection, receiver: PeerId) -> OutgoingConnection:
        ring = None if self._carrier == "tcp" else SharedRing()
        offer, needs_ring = ring.ref if ring else None, self._carrier == "shared memory"
        await connection.send(OpenChannel(sender=self._sender, ring=offer, needs_ring=needs_ring))
        answer, _ = await connection.receive(limit=CONTROL_BYTES)
        match answer:
            case ChannelOpened():
                ring = ring if answer.shared else None
                return OutgoingConnection(receiver, connection.detach(), ring, answer.max_bytes)
            case Declined():
                raise ConnectionRefusedError(answer.reason)
            case Failed():
                raise InputError(f"receiver {receiver!r} refused this sender: {answer.cause}")
        raise MessageError(f"{type(answer).__name__} is out of place")
