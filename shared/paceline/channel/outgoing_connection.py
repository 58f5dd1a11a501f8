"""A sender's connection to one receiver.

The caller of `send` writes the bytes itself, straight from its tensors, and reads the receiver's few replies
on the way. A receiver that is slow says so every second, so one that is silent for long is dead.
"""

import socket
from collections.abc import Iterator
from contextlib import suppress

from paceline.base.errors import MessageError
from paceline.channel.blocking_or_async import Deadline, Turns, Waiter
from paceline.channel.connection import STALL_SECONDS
from paceline.channel.frames import FrameParser, frame_head, pour
from paceline.channel.peers import CONTROL_BYTES, Carrier, PeerLost
from paceline.channel.shared_ring import SLOT_BYTES, Ring
from paceline.channel.tensor_packing import Packed, Packer
from paceline.wire.message import Message
from paceline.wire.messages.channel import (
    ChannelClosed,
    CloseChannel,
    PeerId,
    PieceCopied,
    ReceiverAlive,
)

_WRITE_BYTES = 2 << 20
_UNSENT_BYTES = 128 << 10
"""The kernel takes little more than it can send at once, so bytes are still in the cache when they leave."""
_MOST_BUFFERS = 512
"""In one `sendmsg`, which takes no more than 1,024."""
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
"""conda's Pythons for Linux lack the name."""


class Outlet:
    def __init__(self, receiver: PeerId, connected: socket.socket, ring: Ring | None, max_bytes: int) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self.carrier: Carrier = "shared memory" if ring else "tcp"
        self.problem: str | None = None
        """Why nothing more can be sent."""
        self.packer = Packer(max_bytes, can_share=ring is not None)
        self._receiver = receiver
        self._socket = connected
        self._ring = ring
        self._turns = Turns()
        self._parser = FrameParser(CONTROL_BYTES, 0)
        self._parcels = 0
        self._is_in_parcel = False
        self._is_over = False
        self._loss_was_raised = False
        self._last_words: ChannelClosed | None = None

    async def send(self, packed: Packed, waiter: Waiter, deadline: Deadline) -> None:
        head, is_shared, parts = packed
        await self._take_turn(waiter, deadline)
        try:
            if self.problem:
                raise self._lost(self.problem)
            self._listen()
            if is_shared and self._ring:
                await self._write_shared(head, parts, self._ring, waiter, deadline)
            else:
                await self._write([head, *parts], waiter, deadline)
            self._parcels += 1
            self._is_in_parcel = False
        except PeerLost:
            self._loss_was_raised = self._is_over
            raise
        finally:
            if self._is_in_parcel and not self.problem:
                self.problem = "a send was cancelled or timed out partway; connect again"
                self._shut(socket.SHUT_WR)
            self._give_up_turn()

    async def look_for_loss(self, waiter: Waiter) -> None:
        """Sets `problem` if the receiver has gone since the last send. One under way sees that itself."""
        if self.problem or self._turns.is_taken or not await self._turns.take(waiter, Deadline(0)):
            return
        try:
            with suppress(PeerLost):
                self._listen()
        finally:
            self._give_up_turn()

    async def begin_closing(self, waiter: Waiter, deadline: Deadline) -> None:
        await self._take_turn(waiter, deadline)
        try:
            if not self.problem:
                self.problem = "the sender is closed"
                with suppress(PeerLost):  # Whether that lost anything, `finish_closing` tells.
                    await self._write([memoryview(frame_head(CloseChannel()))], waiter, deadline)
        finally:
            self._give_up_turn()

    async def finish_closing(self, waiter: Waiter, deadline: Deadline) -> None:
        """Returns once all that was sent is in the queue. A loss that is known is not raised again."""
        await self._take_turn(waiter, deadline)
        try:
            with suppress(PeerLost):
                while not self._is_over:
                    await self._wait(waiter, deadline)
            arrived = self._last_words.parcels if self._last_words else None
            if (arrived is None or arrived < self._parcels) and not self._loss_was_raised:
                self._loss_was_raised = True
                count = "an unknown number" if arrived is None else arrived
                raise self._lost(f"{self.problem}; of {self._parcels} messages, {count} arrived")
        finally:
            self._give_up_turn()

    def abort(self) -> None:
        """Let go at once. Whoever is in a send wakes, raises, and frees the socket."""
        self._end("the sender is closed")
        self._free_if_unused()

    async def _write_shared(
        self, head: memoryview, buffers: list[memoryview], ring: Ring, waiter: Waiter, deadline: Deadline
    ) -> None:
        heads = [head]
        for run in _runs(buffers, SLOT_BYTES):
            if not heads:
                await waiter.sleep(0)
            while ring.is_full:
                await self._wait(waiter, deadline)
            piece = ring.fill(run)
            try:
                await self._write([*heads, piece], waiter, deadline)
            finally:
                if not self._is_in_parcel:
                    ring.take_back()
            heads = []

    async def _write(self, buffers: list[memoryview], waiter: Waiter, deadline: Deadline) -> None:
        for index, run in enumerate(_runs(buffers, _WRITE_BYTES)):
            if index:
                await waiter.sleep(0)
            while run := self._write_some(run):
                await self._wait(waiter, deadline, or_writable=True)

    def _write_some(self, run: list[memoryview]) -> list[memoryview]:
        """What is left of it."""
        # Set beforehand, since Ctrl-C during the call is raised as it returns, when bytes have left.
        was_in_parcel, self._is_in_parcel = self._is_in_parcel, True
        try:
            count = self._socket.sendmsg(run)
        except BlockingIOError:
            self._is_in_parcel = was_in_parcel
            return run
        except OSError as error:
            self._listen()  # Its last words may say why.
            raise self._end(f"the connection broke ({error.strerror})") from None
        for index, buffer in enumerate(run):
            if count < len(buffer):
                return [buffer[count:], *run[index + 1 :]]
            count -= len(buffer)
        return []

    async def _wait(self, waiter: Waiter, deadline: Deadline, *, or_writable: bool = False) -> None:
        if deadline.has_passed:
            raise self._timed_out(deadline)
        seconds = deadline.left(STALL_SECONDS)
        if await waiter.ready(self._socket.fileno(), seconds, or_writable=or_writable):
            self._listen()
        elif seconds == STALL_SECONDS:  # The deadline cannot tell: uvloop's timers fire a little early.
            raise self._end(f"it has been silent for {STALL_SECONDS:g} s, so it is frozen or out of reach")

    def _listen(self) -> None:
        """Take in all that the receiver has said, and raise if it has gone."""
        try:
            while data := memoryview(self._socket.recv(1 << 14)):
                while data:
                    count = pour(data, self._parser.space)
                    data = data[count:]
                    if frame := self._parser.advance(count):
                        self._hear(frame.message)
            cause = "its process ended without closing it; look at that process's log"
        except BlockingIOError:
            if not self._last_words:
                return
        except MessageError as error:
            cause = f"it sent a bad frame: {error}"
        except OSError as error:
            cause = f"the connection broke ({error.strerror}); look at that process's log"
        raise self._end(self._last_words.problem or "it was closed" if self._last_words else cause)

    def _hear(self, message: Message) -> None:
        match message:
            case PieceCopied() if self._ring:
                self._ring.free()
            case ChannelClosed():
                self._last_words = message
            case ReceiverAlive():
                pass
            case _:
                raise MessageError(f"{type(message).__name__} is out of place")

    async def _take_turn(self, waiter: Waiter, deadline: Deadline) -> None:
        if not await self._turns.take(waiter, deadline):
            raise self._timed_out(deadline)

    def _give_up_turn(self) -> None:
        self._turns.give_up()
        self._free_if_unused()

    def _end(self, cause: str) -> PeerLost:
        if not self._is_over:
            self.problem, self._is_over = cause, True
            self._shut(socket.SHUT_RDWR)
        return self._lost(self.problem or cause)

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(how)

    def _free_if_unused(self) -> None:
        if self._is_over and not self._turns.is_taken:
            self._socket.close()
            self._ring = None

    def _lost(self, cause: str) -> PeerLost:
        return PeerLost.of(self._receiver, f"lost receiver {self._receiver!r}: {cause}")

    def _timed_out(self, deadline: Deadline) -> TimeoutError:
        return TimeoutError(
            f"receiver {self._receiver!r} did not take the messages within {deadline.seconds:g} s; "
            "its queue may be full, so receive from it or allow more time"
        )


def _runs(buffers: list[memoryview], size: int) -> Iterator[list[memoryview]]:
    """The same bytes, in runs of at most `size`."""
    if len(buffers) <= _MOST_BUFFERS and sum(map(len, buffers)) <= size:
        yield buffers
        return
    run: list[memoryview] = []
    room = size
    for buffer in buffers:
        while buffer:
            run.append(buffer[:room])
            buffer, room = buffer[room:], room - len(run[-1])
            if not room or len(run) == _MOST_BUFFERS:
                yield run
                run, room = [], size
    if run:
        yield run
