"""A receiver's own thread. It accepts senders, checks on them, and fills the queue while nobody receives."""

import asyncio
import logging
import socket
import threading
from contextlib import closing, suppress

import uvloop

from paceline.base.errors import InputError, MessageError
from paceline.base.tasks import first
from paceline.channel import incoming_connection
from paceline.channel.blocking_or_async import ON_LOOP, new_event
from paceline.channel.connection import STALL_SECONDS, Connection
from paceline.channel.handshake import authenticate_caller
from paceline.channel.memory import attach
from paceline.channel.peers import CONTROL_BYTES, RECEIVER
from paceline.channel.receive_loop import ReceiveLoop
from paceline.channel.tls import TlsIdentity
from paceline.wire.messages.channel import OpenChannel
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import Declined

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.005
"""How long after a consumer's last read the thread takes over."""
_NO_SHARED_MEMORY = (
    "the two have no memory in common, which takes Linux, one host, one user and one process namespace; "
    'use carrier="auto"'
)


class ReceiverThread:
    def __init__(
        self, listening: socket.socket, secret: str | None, tls: TlsIdentity | None, reader: ReceiveLoop
    ) -> None:
        self._socket = listening
        self._secret = secret
        self._tls = tls
        self._inbox = reader.inbox
        self._reader = reader
        self._stopping = new_event()
        self._stopped_once = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="paceline-receiver", daemon=True)
        self._thread.start()

    def begin_stopping(self) -> None:
        """It does not wait, so the garbage collector may call it, on any thread."""
        if self._stopped_once.acquire(blocking=False):
            self._stopping.set_result(None)

    def stop(self) -> None:
        self.begin_stopping()
        self._thread.join()

    def _run(self) -> None:
        try:
            with self._socket:
                uvloop.run(first(self._until_stopped(), self._accept(), self._read_ahead(), self._tick()))
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)  # A forked child would keep the port.
        except BaseException as error:
            self._reader.close(f"the receiver's thread failed with {error!r}")
            raise
        self._reader.close()

    async def _until_stopped(self) -> None:
        await asyncio.wrap_future(self._stopping)

    async def _read_ahead(self) -> None:
        reads = 0
        while True:
            if reads != self._reader.consumer_reads:
                reads = self._reader.consumer_reads
                await asyncio.sleep(_GRACE_SECONDS)
            elif await ON_LOOP.ready(self._reader.fileno(), 3600) and reads == self._reader.consumer_reads:
                self._reader.read_available()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(incoming_connection.TICK_SECONDS)
            self._reader.tick()

    async def _accept(self) -> None:
        async with asyncio.TaskGroup() as callers:
            while True:
                try:
                    accepted, origin = await asyncio.get_running_loop().sock_accept(self._socket)
                except OSError as error:
                    log.warning("cannot accept a sender: %s", error)
                    await asyncio.sleep(incoming_connection.TICK_SECONDS)
                else:
                    callers.create_task(self._handshake(accepted, origin[0]))

    async def _handshake(self, accepted: socket.socket, host: str) -> None:
        try:
            with closing(Connection(accepted)) as connection:
                async with asyncio.timeout(STALL_SECONDS):
                    await authenticate_caller(connection, RECEIVER, self._secret, self._tls)
                    await self._open(connection, await connection.expect(OpenChannel, CONTROL_BYTES))
        except MessageError as error:
            log.warning("refused a connection from %s: %s", host, error)
        except OSError as error:
            log.debug("a connection from %s ended before it was open: %r", host, error)

    async def _open(self, connection: Connection, request: OpenChannel) -> None:
        ring = attach(request.ring) if request.ring else None
        if request.needs_ring and ring is None:
            await connection.send(Failed(cause=_NO_SHARED_MEMORY, exit_status=InputError.exit_status))
        elif request.sender in self._inbox.connected:
            # It may be a restarted sender, whose earlier messages are still being read.
            reason = f"it already has a sender {request.sender!r}, and each needs an id of its own"
            await connection.send(Declined(reason=reason))
        else:
            self._reader.add(request.sender, connection.detach(), ring)
            log.info("receiving from sender %r over %s", request.sender, self._inbox.carriers[request.sender])
