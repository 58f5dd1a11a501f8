"""Frames over TCP. A payload goes from its owner's memory to the socket, and from there into its destination.

A connection that failed or was cancelled in mid-frame is of no more use: close it.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from typing import Self, TypeVar

from aiohappyeyeballs import start_connection

from paceline.base.address import Address
from paceline.base.errors import MessageError
from paceline.channel.frames import Frame, FrameParser, frame_head
from paceline.channel.secure_socket import SecureSocket
from paceline.wire.codec import MAX_MESSAGE_BYTES
from paceline.wire.message import Message

M = TypeVar("M", bound=Message)

STALL_SECONDS = 15.0
"""How long a transfer may make no progress at all."""
_SEND_BYTES = 1 << 20
_NO_PAYLOAD = memoryview(b"")


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._is_detached = False
        self._readable: asyncio.Future[None] | None = None
        """The last wait for bytes, for as long as the loop watches the socket."""

    @classmethod
    async def open(cls, address: Address) -> Self:
        candidates = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
        return cls(await start_connection(candidates))

    @property
    def is_encrypted(self) -> bool:
        return isinstance(self._socket, SecureSocket)

    async def start_tls(self, context: ssl.SSLContext) -> bytes:
        """Encrypt all that follows. Returns the peer's certificate, if it showed one."""
        self._unwatch()
        self._socket = secure = SecureSocket(self._socket, context)
        async with asyncio.timeout(STALL_SECONDS):
            await secure.handshake()
        return secure.peer_certificate

    async def send(self, message: Message, payload: memoryview = _NO_PAYLOAD) -> None:
        await self._write(memoryview(frame_head(message, len(payload))))
        await self._write(payload)

    async def receive(self, *, idle: bool = False, limit: int = MAX_MESSAGE_BYTES) -> tuple[Message, int]:
        """The next message and the size of its payload, which the caller must then read or skip.

        An `idle` connection may wait for ever for the frame to begin.
        """
        return await self._read_frame(FrameParser(limit), idle)

    async def expect(self, kind: type[M], limit: int = MAX_MESSAGE_BYTES) -> M:
        message, payload_size = await self.receive(limit=limit)
        if not isinstance(message, kind) or payload_size:
            raise MessageError(f"expected {kind.__name__}, not {type(message).__name__}")
        return message

    async def read_into(self, destination: memoryview) -> None:
        while len(destination):
            async with asyncio.timeout(STALL_SECONDS):
                count = await self._read_some(destination)
            if not count:
                raise ConnectionResetError("the peer closed the connection")
            destination = destination[count:]

    def detach(self) -> socket.socket:
        """Hand over the socket, with all that has not been read. `close` then leaves it open."""
        self._unwatch()
        self._is_detached = True
        return self._socket

    def close(self) -> None:
        self._unwatch()
        if not self._is_detached:
            self._socket.close()

    async def _read_frame(self, parser: FrameParser, idle: bool) -> Frame:
        if idle:
            parser.advance(await self._read_some(parser.space))
        while True:
            await self.read_into(parser.space)
            if frame := parser.advance(len(parser.space)):
                return frame

    async def _read_some(self, destination: memoryview) -> int:
        if isinstance(self._socket, SecureSocket) and self._socket.has_unread:
            with suppress(BlockingIOError):
                return self._socket.recv_into(destination)
        while True:
            await self._watch()
            with suppress(BlockingIOError):
                return self._socket.recv_into(destination)

    def _watch(self) -> asyncio.Future[None]:
        """`loop.sock_recv_into` would start and stop watching for each read, in six system calls."""
        if self._readable is None:
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        self._readable = self._loop.create_future()
        return self._readable

    def _on_readable(self) -> None:
        if self._readable and not self._readable.done():
            self._readable.set_result(None)
        else:
            self._unwatch()

    def _unwatch(self) -> None:
        if self._readable:
            self._readable = None
            self._loop.remove_reader(self._socket.fileno())

    async def _write(self, data: memoryview) -> None:
        for at in range(0, len(data), _SEND_BYTES):
            async with asyncio.timeout(STALL_SECONDS):
                await self._loop.sock_sendall(self._socket, data[at : at + _SEND_BYTES])
