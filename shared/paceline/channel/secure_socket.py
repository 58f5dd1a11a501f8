"""A non-blocking socket that encrypts, and otherwise behaves as the plain one does.

`ssl.SSLSocket` does not: after it has refused a write it needs the very same bytes again, and it has no
`sendmsg`. Here the two rules by which callers wait for a socket still hold:

- Bytes that count as sent are with the kernel. While some of a batch are not, its last byte does not count.
- A read with room for `FULL_READ_BYTES` leaves nothing behind that `select` cannot see. After a smaller one,
  ask `has_unread`.

The stream ends without TLS's closing alert. Frames have lengths, so a cut one is noticed all the same.
"""

import select
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from paceline.base.tasks import until_ready

_RECORD_BYTES = 16 << 10
FULL_READ_BYTES = 4 * _RECORD_BYTES
_BATCH_BYTES = 16 * _RECORD_BYTES


class SecureSocket(socket.socket):
    def __init__(self, plain: socket.socket, context: ssl.SSLContext) -> None:
        """It takes over the descriptor of `plain`."""
        super().__init__(fileno=plain.detach())
        self.setblocking(False)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_listener = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_listener)
        self._unsent = memoryview(b"")

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                pass
            finally:  # After a failure it is the alert, which tells the peer why.
                self._unsent = memoryview(self._outgoing.read())
                while not self._flush():
                    await until_ready(self.fileno(), writable=True)
            await until_ready(self.fileno())
            with suppress(BlockingIOError):
                if not self._fill(_RECORD_BYTES):
                    raise ConnectionResetError("the peer closed the connection during the TLS handshake")

    @property
    def peer_certificate(self) -> bytes:
        return self._tls.getpeercert(binary_form=True) or b""

    @property
    def has_unread(self) -> bool:
        return bool(self._tls.pending() or self._incoming.pending)

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        room = memoryview(bytearray(size))
        return bytes(room[: self.recv_into(room)])

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        room = memoryview(buffer)
        while not (count := self._decrypt(room)):
            # The start of a record may be here already, and its plain bytes need room too.
            if not self._fill(min(max(len(room) - 2 * _RECORD_BYTES, _RECORD_BYTES), _BATCH_BYTES)):
                return 0
        return count

    def send(self, data: Any, flags: int = 0, /) -> int:
        return self.sendmsg([data])

    def sendmsg(self, buffers: Iterable[Any], *_: Any) -> int:
        if self._unsent:
            if not self._flush():
                raise BlockingIOError
            return 1
        if not self._is_writable():  # What has been encrypted can never be taken back.
            raise BlockingIOError
        if not (batch := _first_bytes(buffers, _BATCH_BYTES)):
            return 0
        self._tls.write(batch)
        self._unsent = memoryview(self._outgoing.read())
        return len(batch) if self._flush() else len(batch) - 1

    def _decrypt(self, room: memoryview) -> int:
        count = 0
        with suppress(ssl.SSLWantReadError):
            while count < len(room) and self.has_unread:
                got: Any = self._tls.read(len(room) - count, room[count:])
                if not got:
                    raise ConnectionResetError("the peer has ended TLS")
                count += got
        return count

    def _fill(self, size: int) -> int:
        return self._incoming.write(super().recv(size))

    def _flush(self) -> bool:
        with suppress(BlockingIOError):
            while self._unsent:
                self._unsent = self._unsent[super().send(self._unsent) :]
        return not self._unsent

    def _is_writable(self) -> bool:
        poll = select.poll()
        poll.register(self, select.POLLOUT)
        return bool(poll.poll(0))


def _first_bytes(buffers: Iterable[Any], limit: int) -> bytes | memoryview:
    """Small buffers are joined, so that they share a record."""
    parts = []
    for buffer in buffers:
        parts.append(memoryview(buffer)[:limit])
        if not (limit := limit - len(parts[-1])):
            break
    return parts[0] if len(parts) == 1 else b"".join(parts)
