"""Turns one sender's bytes into messages in the inbox. It does no I/O.

The rules:
- A message is checked against the limits, and has its room in the inbox, before it gets memory.
- While it waits for room the sender is *paused*: no more is parsed, and the caller must read no more.
- A message enters the inbox whole or not at all.
- Bad input raises `MessageError` and nothing else. The stream is then of no more use.
"""

from collections import deque
from collections.abc import Callable

from paceline.base.errors import MessageError
from paceline.channel.frames import Frame, FrameParser, copy_into, frame_head
from paceline.channel.inbox import Inbox, QueuedMessage
from paceline.channel.message_limits import MAX_HEADER_BYTES, part_sizes, unpack_meta
from paceline.channel.shared_ring import bulk_copy
from paceline.wire.messages.channel import CloseChannel, Parcel, ParcelPiece, PeerId, PieceCopied

_PIECE_COPIED = frame_head(PieceCopied())


class MessageAssembler:
    """Give it bytes with `feed`; or write them to `space` and call `advance`, which saves a copy."""

    def __init__(
        self, sender: PeerId, inbox: Inbox, allocate: Callable[[int], memoryview], ring: memoryview | None
    ) -> None:
        self.sender = sender
        self.message_count = 0
        self.is_paused = self.is_finished = False
        self.replies = bytearray()
        """What the caller has yet to write to the sender."""
        self._inbox = inbox
        self._allocate = allocate
        self._ring = ring
        self._parser = FrameParser(MAX_HEADER_BYTES, inbox.max_bytes)
        self._unparsed = memoryview(b"")
        self._header, self._sizes = Parcel(), [0]
        self._parts: list[memoryview] = []
        """The buffers of the message under way, if there is one: its meta, and then its tensors."""
        self._unfilled: deque[memoryview] = deque()
        self._missing = 0
        self._is_in_payload = False

    @property
    def is_in_message(self) -> bool:
        return bool(self._parts) or not self._parser.is_between_frames

    @property
    def space(self) -> memoryview:
        return self._unfilled[0] if self._is_in_payload else self._parser.space

    def feed(self, data: bytes | memoryview) -> None:
        data = memoryview(data)
        while data and not (self.is_paused or self.is_finished):
            count = copy_into(data, self.space)
            data = data[count:]
            self.advance(count)
        self._unparsed = data

    def advance(self, count: int) -> None:
        if self._is_in_payload:
            self._mark_filled(count)
        elif frame := self._parser.advance(count):
            self._handle(frame)

    def resume(self) -> None:
        """Go on, now that the inbox has room for this sender."""
        self._reserve()
        self.feed(self._unparsed)

    def _handle(self, frame: Frame) -> None:
        message, payload_size = frame
        match message:
            case Parcel() if not self._parts:
                self._on_header(message, payload_size)
            case ParcelPiece() if self._parts and not payload_size:
                self._on_piece(message)
            case CloseChannel() if not self._parts and not payload_size:
                self.is_finished = True
            case _:
                raise MessageError(f"{type(message).__name__} is out of place")

    def _on_header(self, header: Parcel, payload_size: int) -> None:
        if header is not self._header:
            self._header, self._sizes = header, part_sizes(header)
        size, limit = sum(self._sizes), self._inbox.max_bytes
        if size > limit:
            raise MessageError(f"a message of {size:,} bytes is over the limit of {limit:,}")
        if payload_size != (0 if header.shared else size):
            raise MessageError(f"a message of {size:,} bytes came with a payload of {payload_size:,}")
        self._missing = size
        self._reserve()

    def _reserve(self) -> None:
        self.is_paused = not self._inbox.reserve(self.sender, self._missing)
        if not self.is_paused:
            self._parts = list(map(self._allocate, self._sizes))
            self._unfilled.extend(filter(None, self._parts))
            self._is_in_payload = not self._header.shared
            self._deliver_if_whole()

    def _on_piece(self, piece: ParcelPiece) -> None:
        if self._ring is None or piece.offset + piece.size > len(self._ring):
            raise MessageError("a piece lies outside the shared memory")
        if piece.size > self._missing:
            raise MessageError("a piece reaches past the end of its tensors")
        data = self._ring[piece.offset : piece.offset + piece.size]
        while data:
            count = bulk_copy(data, self._unfilled[0])
            data = data[count:]
            self._mark_filled(count)
        self.replies += _PIECE_COPIED

    def _mark_filled(self, count: int) -> None:
        self._missing -= count
        if rest := self._unfilled.popleft()[count:]:
            self._unfilled.appendleft(rest)
        self._deliver_if_whole()

    def _deliver_if_whole(self) -> None:
        if not self._missing:
            meta, *tensors = self._parts
            self._inbox.put(QueuedMessage(self.sender, self._header.tensors, tensors, unpack_meta(meta)))
            self._parts, self._is_in_payload = [], False
            self.message_count += 1
