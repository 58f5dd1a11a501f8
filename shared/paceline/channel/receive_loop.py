"""Moves bytes from every sender's socket into the inbox, for whichever thread calls it.

A *consumer*, a caller of `receive`, reads the sockets itself. The receiver's own thread reads only while no
consumer does. All state is behind one lock, which is never held through a wait.
"""

import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from paceline.base.errors import MessageError
from paceline.channel.blocking_or_async import Waiter, new_event
from paceline.channel.busy_wait import BusyWait
from paceline.channel.inbox import Inbox, QueuedMessage
from paceline.channel.incoming_connection import IncomingConnection
from paceline.channel.message_assembler import MessageAssembler
from paceline.channel.peers import PeerLost
from paceline.channel.receive_buffers import ReceiveBuffers
from paceline.wire.messages.channel import ChannelOpened, PeerId

log = logging.getLogger(__name__)

_BURST_SECONDS = 0.002
"""How long one call goes on reading, and so keeps the lock and its caller's event loop."""


class ReceiveLoop:
    def __init__(self, inbox: Inbox) -> None:
        self.consumer_reads = 0
        self.joined = new_event()
        """Set, and replaced, whenever a sender joins or the loop closes."""
        self.is_closed = False
        self.inbox = inbox
        self._lock = threading.Lock()
        self._buffers = ReceiveBuffers(inbox.max_bytes)
        self._connections: dict[PeerId, IncomingConnection] = {}
        self._readable: deque[IncomingConnection] = deque()
        self._sockets = selectors.DefaultSelector()
        self._wakeup = _ConsumerWakeup()
        self._busy_wait = BusyWait()

    def fileno(self) -> int:
        """Readable while there is something to read."""
        return self._sockets.fileno()

    def add(self, sender: PeerId, connected: socket.socket, ring: memoryview | None) -> None:
        assembler = MessageAssembler(sender, self.inbox, self._buffers.take, ring)
        incoming = IncomingConnection(connected, assembler)
        with self._lock:
            self._connections[sender] = incoming
            self.inbox.join(sender, "tcp" if ring is None else "shared memory")
            self._watch(incoming, True)
            incoming.reply(ChannelOpened(max_bytes=self.inbox.max_bytes, shared=ring is not None))
            self._signal_joined()

    def expect(self, senders: int) -> None:
        with self._lock:
            if not self.is_closed:
                self.inbox.expected = senders
                self._after_change()

    def take(self) -> QueuedMessage | None:
        """The next message, if it is here. Raises `PeerLost` in its turn, and `EOFError` at the end."""
        with self._lock:
            try:
                if not self.inbox and not self.is_closed:
                    self.consumer_reads += 1
                    self._read(until=self.inbox.__len__)
                if self.inbox.has_ended:
                    raise EOFError("the Receiver is closed" if self.is_closed else "every sender has closed")
                return self.inbox.take()
            finally:
                self._after_change()

    async def wait(self, waiter: Waiter, seconds: float) -> None:
        """Wait until `take` may have something."""
        with self._lock:
            if self._can_take():
                return
            self._wakeup.waiters += 1
        try:
            await self._busy_wait.wait(self._wakeup.selector.fileno(), waiter, seconds)
        finally:
            with self._lock:
                self._wakeup.waiters -= 1
                if self.is_closed:
                    self._wakeup.close_if_unused()

    def read_available(self) -> None:
        with self._lock:
            self._read(until=lambda: False)
            self._after_change()

    def tick(self) -> None:
        with self._lock:
            for incoming in list(self._connections.values()):
                self._run_guarded(incoming, incoming.tick)
            self._after_change()

    def close(self, problem: str | None = None) -> None:
        """Disconnect every sender. The messages in the inbox stay there."""
        with self._lock:
            for incoming in list(self._connections.values()):
                self._drop(incoming, problem)
            self.is_closed, self.inbox.expected = True, 0
            self._after_change()
            self._signal_joined()
            self._readable.clear()
            self._buffers.close()
            self._sockets.close()
            self._wakeup.close_if_unused()

    def _read(self, until: Callable[[], int]) -> None:
        """Read each readable socket in turn, and across calls, so that no sender is preferred."""
        stop = time.monotonic() + _BURST_SECONDS
        while True:
            if not self._readable:
                self._readable.extend([key.data for key, _ in self._sockets.select(0)])
            if not self._readable:
                return
            if (incoming := self._readable.popleft()).is_watched:
                self._run_guarded(incoming, incoming.read)
            if until() or time.monotonic() > stop:
                return

    def _run_guarded(self, incoming: IncomingConnection, action: Callable[[], None]) -> None:
        try:
            action()
        except EOFError:
            self._drop(incoming, "it died or broke off without closing; look at that process's log")
        except MessageError as error:
            self._drop(incoming, f"a frame was refused: {error}")
        except (OSError, MemoryError) as error:
            self._drop(incoming, f"the connection broke: {str(error) or 'out of memory'}")
        except BaseException:
            # Such as Ctrl-C, which may have come between a read and its bookkeeping.
            self._drop(incoming, "the receiver was interrupted while it read; connect again")
            raise
        else:
            if incoming.assembler.is_finished:
                return self._drop(incoming)
            incoming.flush()
            self._watch(incoming, not incoming.assembler.is_paused)

    def _drop(self, incoming: IncomingConnection, problem: str | None = None) -> None:
        sender = incoming.assembler.sender
        loss = PeerLost.of(sender, f"lost sender {sender!r}: {problem}") if problem else None
        log.info("%s", loss or f"the connection from sender {sender!r} is closed")
        self._watch(incoming, False)
        self.inbox.leave(sender, loss)
        self._connections.pop(sender).close(problem)

    def _watch(self, incoming: IncomingConnection, wanted: bool) -> None:
        if incoming.is_watched == wanted:
            return
        incoming.is_watched = wanted
        for selector in (self._sockets, self._wakeup.selector):
            if wanted:
                selector.register(incoming.socket, selectors.EVENT_READ, incoming)
            else:
                selector.unregister(incoming.socket)

    def _after_change(self) -> None:
        """Follows every change: it resumes the paused senders that now have room, and wakes consumers."""
        while (sender := self.inbox.next_to_reserve()) is not None:
            incoming = self._connections[sender]
            self._run_guarded(incoming, incoming.assembler.resume)
        self._wakeup.update(self._can_take())

    def _can_take(self) -> bool:
        return bool(self.inbox) or self.inbox.has_ended

    def _signal_joined(self) -> None:
        joined, self.joined = self.joined, new_event()
        joined.set_result(None)


class _ConsumerWakeup:
    """What consumers wait on: the senders' sockets, and a socket pair for when another thread read them."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.waiters = 0
        self._reader, self._writer = socket.socketpair()
        self._is_set = False
        self.selector.register(self._reader, selectors.EVENT_READ)

    def update(self, can_take: bool) -> None:
        if can_take and self.waiters and not self._is_set:
            self._is_set = bool(self._writer.send(b"!"))
        elif self._is_set and not can_take:
            self._is_set = not self._reader.recv(1)

    def close_if_unused(self) -> None:
        if not self.waiters:
            self._is_set = False
            for each in (self.selector, self._reader, self._writer):
                each.close()
