"""Moves bytes from every sender's socket into the inbox, for whichever thread calls it.

A *consumer*, someone in `receive`, pumps for itself. The receiver's own thread pumps only while no consumer
does. All state is behind one lock, which is never held through a wait.
"""

import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from paceline.base.errors import MessageError
from paceline.channel.blocking_or_async import Waiter, new_signal
from paceline.channel.busy_wait import Lookout
from paceline.channel.inbox import Arrival, Inbox
from paceline.channel.incoming_connection import Inlet
from paceline.channel.message_assembler import Assembler
from paceline.channel.peers import PeerLost
from paceline.channel.receive_buffers import Recycler
from paceline.wire.messages.channel import ChannelOpened, PeerId

log = logging.getLogger(__name__)

_BURST_SECONDS = 0.002
"""How long one call goes on reading, and so keeps the lock and its caller's event loop."""


class Pump:
    def __init__(self, inbox: Inbox) -> None:
        self.visits = 0
        """How often consumers have pumped."""
        self.joined = new_signal()
        """Set, and replaced, whenever a sender joins or the pump closes."""
        self.is_closed = False
        self._inbox = inbox
        self._lock = threading.Lock()
        self._recycler = Recycler(inbox.max_bytes)
        self._inlets: dict[PeerId, Inlet] = {}
        self._readable: deque[Inlet] = deque()
        self._sockets = selectors.DefaultSelector()
        self._news = _News()
        self._lookout = Lookout()

    def fileno(self) -> int:
        """Readable while there is something to pump."""
        return self._sockets.fileno()

    def add(self, sender: PeerId, connected: socket.socket, ring: memoryview | None) -> None:
        inlet = Inlet(connected, Assembler(sender, self._inbox, self._recycler.take, ring))
        with self._lock:
            self._inlets[sender] = inlet
            self._inbox.join(sender, "tcp" if ring is None else "shared memory")
            self._watch(inlet, True)
            inlet.say(ChannelOpened(max_bytes=self._inbox.max_bytes, shared=ring is not None))
            self._signal_joined()

    def expect(self, senders: int) -> None:
        with self._lock:
            if not self.is_closed:
                self._inbox.expected = senders
                self._settle()

    def take(self) -> Arrival | None:
        """The next message, if it is here. Raises `PeerLost` in its turn, and `EOFError` at the end."""
        with self._lock:
            try:
                if not self._inbox and not self.is_closed:
                    self.visits += 1
                    self._read(until=self._inbox.__len__)
                if self._inbox.has_ended:
                    raise EOFError("the Receiver is closed" if self.is_closed else "every sender has closed")
                return self._inbox.take()
            finally:
                self._settle()

    async def wait(self, waiter: Waiter, seconds: float) -> None:
        """Until `take` may have something."""
        with self._lock:
            if self._has_news():
                return
            self._news.listeners += 1
        try:
            await self._lookout.wait(self._news.selector.fileno(), waiter, seconds)
        finally:
            with self._lock:
                self._news.listeners -= 1
                if self.is_closed:
                    self._news.close_if_unused()

    def pump(self) -> None:
        with self._lock:
            self._read(until=lambda: False)
            self._settle()

    def tick(self) -> None:
        with self._lock:
            for inlet in list(self._inlets.values()):
                self._serve(inlet, inlet.tick)
            self._settle()

    def close(self, problem: str | None = None) -> None:
        """What is in the inbox stays there."""
        with self._lock:
            for inlet in list(self._inlets.values()):
                self._drop(inlet, problem)
            self.is_closed, self._inbox.expected = True, 0
            self._settle()
            self._signal_joined()
            self._readable.clear()
            self._recycler.close()
            self._sockets.close()
            self._news.close_if_unused()

    def _read(self, until: Callable[[], int]) -> None:
        """From each readable socket in turn, and across calls, so that no sender is preferred."""
        stop = time.monotonic() + _BURST_SECONDS
        while True:
            if not self._readable:
                self._readable.extend([key.data for key, _ in self._sockets.select(0)])
            if not self._readable:
                return
            if (inlet := self._readable.popleft()).is_watched:
                self._serve(inlet, inlet.read)
            if until() or time.monotonic() > stop:
                return

    def _serve(self, inlet: Inlet, action: Callable[[], None]) -> None:
        try:
            action()
        except EOFError:
            self._drop(inlet, "it died or broke off without closing; look at that process's log")
        except MessageError as error:
            self._drop(inlet, f"a frame was refused: {error}")
        except (OSError, MemoryError) as error:
            self._drop(inlet, f"the connection broke: {str(error) or 'out of memory'}")
        except BaseException:
            # Such as Ctrl-C, which may have come between a read and its bookkeeping.
            self._drop(inlet, "the receiver was interrupted while it read; connect again")
            raise
        else:
            if inlet.assembler.is_finished:
                return self._drop(inlet)
            inlet.flush()
            self._watch(inlet, not inlet.assembler.is_held)

    def _drop(self, inlet: Inlet, problem: str | None = None) -> None:
        sender = inlet.assembler.sender
        loss = PeerLost.of(sender, f"lost sender {sender!r}: {problem}") if problem else None
        log.info("%s", loss or f"the connection from sender {sender!r} is closed")
        self._watch(inlet, False)
        self._inbox.leave(sender, loss)
        self._inlets.pop(sender).close(problem)

    def _watch(self, inlet: Inlet, wanted: bool) -> None:
        if inlet.is_watched == wanted:
            return
        inlet.is_watched = wanted
        for selector in (self._sockets, self._news.selector):
            if wanted:
                selector.register(inlet.socket, selectors.EVENT_READ, inlet)
            else:
                selector.unregister(inlet.socket)

    def _settle(self) -> None:
        """Ends every change: free room goes to those who are held, and consumers learn of any news."""
        while (sender := self._inbox.next_in_line()) is not None:
            inlet = self._inlets[sender]
            self._serve(inlet, inlet.assembler.resume)
        self._news.show(self._has_news())

    def _has_news(self) -> bool:
        return bool(self._inbox) or self._inbox.has_ended

    def _signal_joined(self) -> None:
        joined, self.joined = self.joined, new_signal()
        joined.set_result(None)


class _News:
    """What consumers wait on: the senders' sockets, and a bell for when another thread has read those."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.listeners = 0
        self._bell, self._rope = socket.socketpair()
        self._is_ringing = False
        self.selector.register(self._bell, selectors.EVENT_READ)

    def show(self, has_news: bool) -> None:
        if has_news and self.listeners and not self._is_ringing:
            self._is_ringing = bool(self._rope.send(b"!"))
        elif self._is_ringing and not has_news:
            self._is_ringing = not self._bell.recv(1)

    def close_if_unused(self) -> None:
        if not self.listeners:
            self._is_ringing = False
            for each in (self.selector, self._bell, self._rope):
                each.close()
