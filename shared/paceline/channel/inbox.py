"""A receiver's one bounded queue, and who its senders are. It does no I/O.

The rules:
- A message reserves its room before memory is taken for it, and keeps it until it is handed out.
- Senders get room in the order in which they asked, so small messages cannot starve a large one.
- A sender's loss is handed out once, after all of its messages.
- The stream ends when the expected number of senders have come, all have gone, and the queue is empty.
"""

from collections import deque
from typing import Any, NamedTuple

from paceline.channel.peers import Carrier, PeerLost
from paceline.wire.messages.channel import PeerId, Shape


class QueuedMessage(NamedTuple):
    sender: PeerId
    tensors: tuple[tuple[str, Shape], ...]
    buffers: list[memoryview]
    meta: Any


class Inbox:
    def __init__(self, max_messages: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.expected: int | None = None
        self.carriers: dict[PeerId, Carrier] = {}
        """The carrier of every sender that has connected, whether or not it still is."""
        self.connected: set[PeerId] = set()
        self._free_messages, self._free_bytes = max_messages, max_bytes
        self._queue: deque[tuple[QueuedMessage, int] | PeerLost] = deque()
        self._reserved: dict[PeerId, int] = {}
        self._waiting: dict[PeerId, int] = {}

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def has_ended(self) -> bool:
        if self._queue or self.connected or self.expected is None:
            return False
        return len(self.carriers) >= self.expected

    def join(self, sender: PeerId, carrier: Carrier) -> None:
        self.carriers[sender] = carrier
        self.connected.add(sender)

    def leave(self, sender: PeerId, loss: PeerLost | None = None) -> None:
        self.connected.remove(sender)
        self._waiting.pop(sender, None)
        if sender in self._reserved:
            self._release(self._reserved.pop(sender))
        if loss:
            self._queue.append(loss)

    def reserve(self, sender: PeerId, size: int) -> bool:
        """Reserve room for the sender's next message. If there is none, the sender waits for its turn."""
        self._waiting[sender] = size
        if self.next_to_reserve() != sender:
            return False
        self._reserved[sender] = self._waiting.pop(sender)
        self._free_messages -= 1
        self._free_bytes -= size
        return True

    def next_to_reserve(self) -> PeerId | None:
        """The waiting sender for which `reserve` would now succeed."""
        for sender, size in self._waiting.items():
            return sender if self._free_messages and size <= self._free_bytes else None
        return None

    def put(self, message: QueuedMessage) -> None:
        self._queue.append((message, self._reserved.pop(message.sender)))

    def take(self) -> QueuedMessage | None:
        if not self._queue:
            return None
        entry = self._queue.popleft()
        if isinstance(entry, PeerLost):
            raise entry
        message, size = entry
        self._release(size)
        return message

    def _release(self, size: int) -> None:
        self._free_messages += 1
        self._free_bytes += size
