"""Accepts a shard's direct connections, each of which must first prove that it knows the secret."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Self

from paceline.base.address import Address
from paceline.base.errors import MessageError
from paceline.channel.handshake import authenticate_caller, new_token
from paceline.channel.listening_socket import listen
from paceline.channel.tls import listener_identity
from paceline.service.service import Service
from paceline.transport.direct_connection import DirectConnection
from paceline.wire.messages.shards import Endpoint

log = logging.getLogger(__name__)

ConnectionHandler = Callable[[DirectConnection], Awaitable[None]]

_ACCEPT_PAUSE_SECONDS = 0.5


class ShardListener:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._tls = listener_identity()
        self._socket = listen(Address.parse(service.options.listen or "127.0.0.1"), service.secret)
        self.bound = Address(*self._socket.getsockname()[:2])
        address = str(self.bound.advertised(service.options.advertise, service.bus.connection.host))
        log.info("taking direct connections at %s%s", address, ", with TLS" if self._tls else "")
        service.heartbeats.update(address=address)
        self.endpoint = Endpoint(member=service.member, address=address, token=new_token(service.secret))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    async def accept(self, handler: ConnectionHandler) -> None:
        async with asyncio.TaskGroup() as connections:
            while True:
                try:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                except OSError as error:  # Out of files, most likely, which is no reason to lose the tables.
                    log.warning("cannot accept a connection: %s", error)
                    await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
                else:
                    connections.create_task(self._serve(accepted, handler))

    async def _serve(self, accepted: socket.socket, handler: ConnectionHandler) -> None:
        try:
            with closing(DirectConnection(accepted)) as connection:
                await authenticate_caller(connection, self.endpoint, self._service.secret, self._tls)
                await handler(connection)
        except MessageError as error:
            self._service.bus.refuse(f"direct connection: {error}")
        except OSError as error:
            log.debug("a direct connection ended: %s", error)
