"""A sender's connection to one receiver.

The caller of `send` writes the bytes itself, straight from its tensors, and reads the receiver's few replies
on the way. A receiver that is slow says so every second, so one that is silent for long is dead.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress

from paceline.base.errors import MessageError
from paceline.channel.blocking_or_async import Deadline, FairLock, Waiter
from paceline.channel.connection import STALL_SECONDS
from paceline.channel.frames import FrameParser, copy_into, frame_head
from paceline.channel.peers import CONTROL_BYTES, Carrier, PeerLost
from paceline.channel.shared_ring import SLOT_BYTES, SharedRing
from paceline.channel.tensor_packing import PackedMessage, TensorPacker
from paceline.wire.message import Message
from paceline.wire.messages.channel import ChannelClosed, CloseChannel, PeerId, PieceCopied, ReceiverAlive

_WRITE_BYTES = 2 << 20
_UNSENT_BYTES = 128 << 10
"""The kernel takes little more than it can send at once, so bytes are still in the cache when they leave."""
_MOST_BUFFERS = 512
"""In one `sendmsg`, which takes no more than 1,024."""
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
"""conda's Pythons for Linux lack the name."""


class OutgoingConnection:
    def __init__(
        self, receiver: PeerId, connected: socket.socket, ring: SharedRing | None, max_bytes: int
    ) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self.carrier: Carrier = "shared memory" if ring else "tcp"
        self.problem: str | None = None
        """Why nothing more can be sent."""
        self.packer = TensorPacker(max_bytes, can_share=ring is not None)
        self._receiver = receiver
        self._socket = connected
        self._ring = ring
        self._lock = FairLock()
        self._parser = FrameParser(CONTROL_BYTES, 0)
        self._sent_count = 0
        self._is_in_message = False
        self._has_ended = False
        self._loss_was_raised = False
        self._close_reply: ChannelClosed | None = None

    async def send(self, packed: PackedMessage, waiter: Waiter, deadline: Deadline) -> None:
        head, is_shared, parts = packed
        await self._acquire(waiter, deadline)
        try:
            if self.problem:
                raise self._lost(self.problem)
            self._read_replies()
            if is_shared and self._ring:
                await self._write_shared(head, parts, self._ring, waiter, deadline)
            else:
                await self._write([head, *parts], waiter, deadline)
            self._sent_count += 1
            self._is_in_message = False
        except PeerLost:
            self._loss_was_raised = self._has_ended
            raise
        finally:
            if self._is_in_message and not self.problem:
                self.problem = "a send was cancelled or timed out partway; connect again"
                self._shutdown(socket.SHUT_WR)
            self._release()

    async def check_for_loss(self, waiter: Waiter) -> None:
        """Sets `problem` if the receiver has gone. A send that is under way notices that by itself."""
        if self.problem or self._lock.is_locked or not await self._lock.acquire(waiter, Deadline(0)):
            return
        try:
            with suppress(PeerLost):
                self._read_replies()
        finally:
            self._release()

    async def begin_closing(self, waiter: Waiter, deadline: Deadline) -> None:
        await self._acquire(waiter, deadline)
        try:
            if not self.problem:
                self.problem = "the sender is closed"
                with suppress(PeerLost):  # Whether that lost anything, `finish_closing` tells.
                    await self._write([memoryview(frame_head(CloseChannel()))], waiter, deadline)
        finally:
            self._release()

    async def finish_closing(self, waiter: Waiter, deadline: Deadline) -> None:
        """Returns once all that was sent is in the queue. A loss that is known is not raised again."""
        await self._acquire(waiter, deadline)
        try:
            with suppress(PeerLost):
                while not self._has_ended:
                    await self._wait(waiter, deadline)
            arrived = self._close_reply.parcels if self._close_reply else None
            if (arrived is None or arrived < self._sent_count) and not self._loss_was_raised:
                self._loss_was_raised = True
                count = "an unknown number" if arrived is None else arrived
                raise self._lost(f"{self.problem}; of {self._sent_count} messages, {count} arrived")
        finally:
            self._release()

    def abort(self) -> None:
        """Disconnect at once. A send that is under way wakes, raises, and closes the socket."""
        self._end("the sender is closed")
        self._close_if_unused()

    async def _write_shared(
        self, head: memoryview, parts: list[memoryview], ring: SharedRing, waiter: Waiter, deadline: Deadline
    ) -> None:
        heads = [head]
        for chunk in _chunks(parts, SLOT_BYTES):
            if not heads:
                await waiter.sleep(0)
            while ring.is_full:
                await self._wait(waiter, deadline)
            piece = ring.fill(chunk)
            try:
                await self._write([*heads, piece], waiter, deadline)
            finally:
                if not self._is_in_message:
                    ring.undo_fill()
            heads = []

    async def _write(self, buffers: list[memoryview], waiter: Waiter, deadline: Deadline) -> None:
        for index, chunk in enumerate(_chunks(buffers, _WRITE_BYTES)):
            if index:
                await waiter.sleep(0)
            while chunk := self._write_some(chunk):
                await self._wait(waiter, deadline, or_writable=True)

    def _write_some(self, chunk: list[memoryview]) -> list[memoryview]:
        """Returns the part that the socket did not take."""
        # Set beforehand, since Ctrl-C during the call is raised as it returns, when bytes have left.
        was_in_message, self._is_in_message = self._is_in_message, True
        try:
            count = self._socket.sendmsg(chunk)
        except BlockingIOError:
            self._is_in_message = was_in_message
            return chunk
        except OSError as error:
            self._read_replies()  # The receiver's last reply may say why.
            raise self._end(f"the connection broke ({error.strerror})") from None
        for index, buffer in enumerate(chunk):
            if count < len(buffer):
                return [buffer[count:], *chunk[index + 1 :]]
            count -= len(buffer)
        return []

    async def _wait(self, waiter: Waiter, deadline: Deadline, *, or_writable: bool = False) -> None:
        if deadline.has_passed:
            raise self._timed_out(deadline)
        seconds = deadline.left(STALL_SECONDS)
        if await waiter.ready(self._socket.fileno(), seconds, or_writable=or_writable):
            self._read_replies()
        elif seconds == STALL_SECONDS:  # The deadline cannot tell: uvloop's timers fire a little early.
            raise self._end(f"it has been silent for {STALL_SECONDS:g} s, so it is frozen or out of reach")

    def _read_replies(self) -> None:
        """Handle every reply that has arrived, and raise if the receiver has gone."""
        try:
            while data := memoryview(self._socket.recv(1 << 14)):
                while data:
                    count = copy_into(data, self._parser.space)
                    data = data[count:]
                    if frame := self._parser.advance(count):
                        self._on_reply(frame.message)
            cause = "its process ended without closing it; look at that process's log"
        except BlockingIOError:
            if not self._close_reply:
                return
        except MessageError as error:
            cause = f"it sent a bad frame: {error}"
        except OSError as error:
            cause = f"the connection broke ({error.strerror}); look at that process's log"
        raise self._end(self._close_reply.problem or "it was closed" if self._close_reply else cause)

    def _on_reply(self, message: Message) -> None:
        match message:
            case PieceCopied() if self._ring:
                self._ring.free()
            case ChannelClosed():
                self._close_reply = message
            case ReceiverAlive():
                pass
            case _:
                raise MessageError(f"{type(message).__name__} is out of place")

    async def _acquire(self, waiter: Waiter, deadline: Deadline) -> None:
        if not await self._lock.acquire(waiter, deadline):
            raise self._timed_out(deadline)

    def _release(self) -> None:
        self._lock.release()
        self._close_if_unused()

    def _end(self, cause: str) -> PeerLost:
        if not self._has_ended:
            self.problem, self._has_ended = cause, True
            self._shutdown(socket.SHUT_RDWR)
        return self._lost(self.problem or cause)

    def _shutdown(self, how: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(how)

    def _close_if_unused(self) -> None:
        if self._has_ended and not self._lock.is_locked:
            self._socket.close()
            self._ring = None

    def _lost(self, cause: str) -> PeerLost:
        return PeerLost.of(self._receiver, f"lost receiver {self._receiver!r}: {cause}")

    def _timed_out(self, deadline: Deadline) -> TimeoutError:
        return TimeoutError(
            f"receiver {self._receiver!r} did not take the messages within {deadline.seconds:g} s; "
            "its queue may be full, so receive from it or allow more time"
        )


def _chunks(buffers: list[memoryview], size: int) -> Iterator[list[memoryview]]:
    """The same bytes, in chunks of at most `size`."""
    if len(buffers) <= _MOST_BUFFERS and sum(map(len, buffers)) <= size:
        yield buffers
        return
    chunk: list[memoryview] = []
    room = size
    for buffer in buffers:
        while buffer:
            chunk.append(buffer[:room])
            buffer, room = buffer[room:], room - len(chunk[-1])
            if not room or len(chunk) == _MOST_BUFFERS:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk
