"""A TCP connection to or from a shard, which takes as few turns of the event loop as it can.

On one host each end may have a window of shared memory. A call's payload that fits then skips the socket.
"""

import asyncio
import os
import socket
from contextlib import suppress

from paceline.base.errors import MessageError
from paceline.base.tasks import at_most, until_ready
from paceline.channel.connection import STALL_SECONDS, Connection
from paceline.channel.frames import FrameParser, frame_head
from paceline.channel.memory import attach, file_behind
from paceline.transport.payloads import NO_PAYLOAD, private_buffer
from paceline.transport.shared_payload_memory import SharedWindow
from paceline.wire.message import Message
from paceline.wire.messages.calls import Call, Outcome, Window

_KEPT_BUFFER_BYTES = 8 << 20
"""A connection reuses its buffer up to this size, since fresh pages are several times slower."""
_EAGER_BYTES = 8 << 20
"""Reading more without a turn of the loop could hold up the heartbeats."""
_LEAST_BULK_BYTES = 256 << 10
"""For less, the extra system calls of `_read_bulk` and `_write_file` cost more than they save."""
_WAKE_BYTES, _BULK_SECONDS = 3 << 20, 5.0


class DirectConnection(Connection):
    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected)
        self.window: SharedWindow | None = None
        self.peer_memory = NO_PAYLOAD
        """What the peer shares: its window or, if it is a trainer, its gradients."""
        self._unread = self._buffer = NO_PAYLOAD
        self._parser = FrameParser()
        """It is kept from call to call, since it remembers the messages that repeat."""

    async def offer_window(self) -> None:
        window = SharedWindow()
        await self.send(Window(memory=window.ref))
        self._open_windows(window, await self.expect(Window))
        if not self.window:  # The shard may have opened ours although we cannot open its own.
            await self.send(Window(memory=None))
            await self.expect(Window)

    async def answer_window(self, offer: Window) -> None:
        self.window, self.peer_memory = None, NO_PAYLOAD
        self._open_windows(SharedWindow(), offer)
        await self.send(Window(memory=self.window.ref if self.window else None))

    async def send(self, message: Message, payload: memoryview = NO_PAYLOAD) -> None:
        at = self.window.place(payload) if self.window else None
        if at is not None and isinstance(message, Call | Outcome):
            message, payload = message.model_copy(update={"shared": (at, at + len(payload))}), NO_PAYLOAD
        head, sent = memoryview(frame_head(message, len(payload))), 0
        if len(payload) >= _LEAST_BULK_BYTES and not self.is_encrypted and (file := file_behind(payload)):
            await self._write(head)
            await self._write_file(*file, len(payload))
            return
        with suppress(BlockingIOError):
            sent = self._socket.sendmsg([head, payload])
        if sent < len(head) + len(payload):
            await self._write(head[sent:])
            await self._write(payload[max(sent - len(head), 0) :])

    async def receive_frame(self, *, idle: bool) -> tuple[Message, int]:
        """As `receive`, but the payload that must then be read may also lie in the peer's window."""
        message, size = await self._read_frame(self._parser, idle)
        if not isinstance(message, Call | Outcome):
            self._parser = FrameParser()  # A trainer's messages can be too large to be remembered.
        elif message.shared:
            start, stop = message.shared
            if size or not start < stop <= len(self.peer_memory):
                raise MessageError(f"there is no window with the bytes {start:,} to {stop:,}")
            self._unread, size = self.peer_memory[start:stop], stop - start
        return message, size

    async def read_payload(self, size: int) -> memoryview:
        """It is valid until the next frame, unless `replace_buffer` is called first."""
        payload, self._unread = self._unread, NO_PAYLOAD
        if not payload:
            buffer = self._buffer if size <= len(self._buffer) else private_buffer(size)
            self._buffer = buffer if size <= _KEPT_BUFFER_BYTES else NO_PAYLOAD
            await self.read_into(payload := buffer[:size])
        return payload

    def replace_buffer(self) -> None:
        self._buffer = NO_PAYLOAD

    async def read_into(self, destination: memoryview) -> None:
        if len(self._unread):
            destination[:], self._unread = self._unread[: len(destination)], self._unread[len(destination) :]
            return
        if len(destination) > _LEAST_BULK_BYTES and not self.is_encrypted:
            destination = await self._read_bulk(destination)
        with suppress(BlockingIOError):  # The loop would first wait a turn, even for bytes that are there.
            while 0 < len(destination) <= _EAGER_BYTES and (count := self._socket.recv_into(destination)):
                destination = destination[count:]
        if len(destination):
            await super().read_into(destination)

    async def _read_bulk(self, destination: memoryview) -> memoryview:
        """The kernel wakes the loop once for many packets. Returns the space that is yet to be filled."""
        async with at_most(_BULK_SECONDS):  # On a slow link, each packet must count as progress.
            while len(destination) > _LEAST_BULK_BYTES:
                self._wake_at(min(len(destination), _WAKE_BYTES))
                if not (count := await self._read_some(destination[:_EAGER_BYTES])):
                    break
                destination = destination[count:]
        self._wake_at(1)
        return destination

    def _wake_at(self, size: int) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    async def _write_file(self, descriptor: int, offset: int, size: int) -> None:
        """The kernel sends the pages themselves, so a write to them shows until the peer has read them."""
        own, stop = self._socket.fileno(), offset + size
        while offset < stop:
            with suppress(BlockingIOError):
                offset += os.sendfile(own, descriptor, offset, stop - offset)
            if offset < stop:
                async with asyncio.timeout(STALL_SECONDS):
                    await until_ready(own, writable=True)

    def _open_windows(self, own: SharedWindow, theirs: Window) -> None:
        if own.ref and theirs.memory and (memory := attach(theirs.memory)) is not None:
            self.window, self.peer_memory = own, memory
