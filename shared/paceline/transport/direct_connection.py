"""A direct connection as both ends of a line use it: with few turns of the loop, and through shared memory.

On one host each end has a *window*, and a payload that fits goes there in place of the socket.
"""

import socket
from contextlib import suppress

from paceline.base.errors import MessageError
from paceline.channel.connection import Connection
from paceline.channel.frames import FrameParser, frame_head
from paceline.channel.memory import attach
from paceline.transport.shared_window import OwnWindow, private_room
from paceline.wire.message import Message
from paceline.wire.messages.calls import Call, Outcome, Window

NOTHING = memoryview(b"")


class Express(Connection):
    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected)
        self._own: OwnWindow | None = None
        self._theirs = self._unread = NOTHING
        self._parser = FrameParser()
        """One for all frames, since it knows the answers that repeat."""

    @property
    def is_shared(self) -> bool:
        return self._own is not None

    def room(self, size: int) -> memoryview:
        """A `Room`, for any thread. Sending what was made in it may take no copy."""
        return own.room(size) if (own := self._own) else private_room(size)

    async def offer_window(self) -> None:
        own = OwnWindow()
        await self.send(Window(memory=own.ref))
        self._open(await self.expect(Window), own)
        if not self.is_shared:  # The shard may have opened ours although we cannot open its own.
            await self.send(Window(memory=None))
            await self.expect(Window)

    async def answer_window(self, offer: Window) -> None:
        self._own, self._theirs = None, NOTHING
        self._open(offer, OwnWindow())
        await self.send(Window(memory=self._own.ref if self._own else None))

    async def send(self, message: Message, payload: memoryview = NOTHING) -> None:
        if self._own and (at := self._own.show(payload)) is not None:
            message, payload = message.model_copy(update={"shared": (at, at + len(payload))}), NOTHING
        head, sent = memoryview(frame_head(message, len(payload))), 0
        with suppress(BlockingIOError):
            sent = self._socket.sendmsg([head, payload])
        if sent < len(head) + len(payload):
            await self._write(head[sent:])
            await self._write(payload[max(sent - len(head), 0) :])

    async def next_frame(self) -> tuple[Message, int]:
        """A message, and the size of the payload that must then be taken, wherever it lies."""
        message, size = await self._read_frame(self._parser, idle=True)
        if not (isinstance(message, Call | Outcome) and message.shared):
            return message, size
        start, stop = message.shared
        if size or not start < stop <= len(self._theirs):
            raise MessageError(f"there is no window with the bytes {start:,} to {stop:,}")
        self._unread = self._theirs[start:stop]
        return message, stop - start

    def take_shared(self) -> memoryview:
        """The frame's payload where it lies in the peer's window, or nothing if it is in the socket."""
        payload, self._unread = self._unread, NOTHING
        return payload

    async def read_into(self, destination: memoryview) -> None:
        if len(self._unread):
            destination[:], self._unread = self._unread[: len(destination)], self._unread[len(destination) :]
            return
        with suppress(BlockingIOError):  # The loop would first wait a turn, even for bytes that are there.
            while len(destination) and (count := self._socket.recv_into(destination)):
                destination = destination[count:]
        if len(destination):
            await super().read_into(destination)

    def _open(self, theirs: Window, own: OwnWindow) -> None:
        if own.ref and theirs.memory and (memory := attach(theirs.memory)) is not None:
            self._own, self._theirs = own, memory
