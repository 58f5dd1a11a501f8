"""A TCP connection to or from a shard, which takes as few turns of the event loop as it can.

On one host each end may have a window of shared memory. A call's payload that fits then skips the socket.
"""

import socket
from contextlib import suppress

from paceline.base.errors import MessageError
from paceline.channel.connection import Connection
from paceline.channel.frames import FrameParser, frame_head
from paceline.channel.memory import attach
from paceline.transport.payloads import NO_PAYLOAD, private_buffer
from paceline.transport.shared_payload_memory import SharedWindow
from paceline.wire.message import Message
from paceline.wire.messages.calls import Call, Outcome, Window

_KEPT_BUFFER_BYTES = 8 << 20
"""A connection reuses its buffer up to this size, since fresh pages are several times slower."""
_EAGER_BYTES = 8 << 20
"""Reading more without a turn of the loop could hold up the heartbeats."""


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
        with suppress(BlockingIOError):  # The loop would first wait a turn, even for bytes that are there.
            while 0 < len(destination) <= _EAGER_BYTES and (count := self._socket.recv_into(destination)):
                destination = destination[count:]
        if len(destination):
            await super().read_into(destination)

    def _open_windows(self, own: SharedWindow, theirs: Window) -> None:
        if own.ref and theirs.memory and (memory := attach(theirs.memory)) is not None:
            self.window, self.peer_memory = own, memory
