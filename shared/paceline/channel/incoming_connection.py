"""A receiver's connection from one sender: the socket around a `MessageAssembler`. It never blocks."""

import socket
from contextlib import suppress

from paceline.channel.connection import STALL_SECONDS
from paceline.channel.frames import frame_head
from paceline.channel.message_assembler import MessageAssembler
from paceline.channel.secure_socket import FULL_READ_BYTES
from paceline.wire.message import Message
from paceline.wire.messages.channel import ChannelClosed, ReceiverAlive

TICK_SECONDS = 1.0
_LARGE_READ_BYTES = 4 << 20
_LOW_WATER_BYTES = 512 << 10
"""Within a large tensor a socket counts as readable only with this much, which saves most wake-ups."""
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}
"""With these the kernel notices in 15 s that an idle sender's host has gone. macOS has the second name."""
_MOST_RETRIES = 6
"""It sends no such probes while a reply is unacknowledged, and would retry that for a quarter of an hour."""


class IncomingConnection:
    def __init__(self, connected: socket.socket, assembler: MessageAssembler) -> None:
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.socket = connected
        self.assembler = assembler
        self.is_watched = False
        self._quiet_ticks = 0
        self._low_water_mark = 1

    def read(self) -> None:
        """One read: of many small messages at once, or straight into a large tensor."""
        space = self.assembler.space
        try:
            if len(space) < FULL_READ_BYTES:
                count = len(data := self.socket.recv(FULL_READ_BYTES))
                self.assembler.feed(data)
            else:
                count = self.socket.recv_into(space[:_LARGE_READ_BYTES])
                self.assembler.advance(count)
        except BlockingIOError:
            return
        if not count:
            raise EOFError
        self._quiet_ticks = 0
        # With TLS, a little of what is still to come has left the kernel already.
        expects_much = len(self.assembler.space) >= _LOW_WATER_BYTES + FULL_READ_BYTES
        self._set_low_water_mark(_LOW_WATER_BYTES if expects_much else 1)

    def tick(self) -> None:
        """Time is counted in ticks, so that a pause of this process is not held against the sender."""
        self._set_low_water_mark(1)  # A slow network must not look like a stall.
        if self.assembler.is_paused:
            self._quiet_ticks = 0
        if not self._quiet_ticks and not self.assembler.replies:
            self.reply(ReceiverAlive())
        self._quiet_ticks += 1
        if self.assembler.is_in_message and self._quiet_ticks * TICK_SECONDS > STALL_SECONDS:
            raise TimeoutError(f"it stalled for {STALL_SECONDS:g} s in the middle of a message")
        if self._retries() >= _MOST_RETRIES:
            raise TimeoutError("its host does not answer")

    def reply(self, message: Message) -> None:
        self.assembler.replies += frame_head(message)
        self.flush()

    def flush(self) -> None:
        if replies := self.assembler.replies:
            with suppress(OSError):  # What a dead sender wrote can still be read, and then reading fails.
                del replies[: self.socket.send(replies)]

    def close(self, problem: str | None) -> None:
        self.reply(ChannelClosed(parcels=self.assembler.message_count, problem=problem and problem[:500]))
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # A forked child may hold the socket too.
        self.socket.close()

    def _set_low_water_mark(self, count: int) -> None:
        if count != self._low_water_mark:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)
            self._low_water_mark = count

    def _retries(self) -> int:
        """Linux's `tcpi_retransmits` or `tcpi_probes`: how often in a row the kernel has had no answer."""
        if not hasattr(socket, "TCP_INFO"):
            return 0
        return max(self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)[2:])
