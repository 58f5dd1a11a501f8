"""Streams gzip, zstd, bz2 and xz in bounded pieces, recognised by their first bytes.

A file may hold any number of members, with zero padding between them. Anything else after a member, and a
member that does not end, is an error: the standard library's file classes stop silently at some of these.
"""

import bz2
import lzma
import re
import zlib
from collections.abc import Generator, Iterator
from typing import Any

from paceline.base.errors import InputError

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_Output = Generator[bytes, None, bytes]

_PIECE = 1 << 18
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}


def detect_compression(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def decompress(pieces: Iterator[bytes], method: str, name: str) -> Iterator[bytes]:
    member: _Decompressor | None = None
    for data in pieces:
        while data := data if member else data.lstrip(b"\0"):
            member = member or _Decompressor(method)
            try:
                data = yield from member.decompress(data)
            except member.errors as error:
                raise InputError(f"{name} is damaged ({method}: {error}); fetch it again") from None
            if member.ended:
                member = None
    if member:
        raise InputError(f"{name} is cut short, in the middle of its {method} data; fetch it again")


class _Decompressor:
    """One member, in any of four formats. `decompress` yields output and returns the input past the end."""

    def __init__(self, method: str) -> None:
        self.errors: tuple[type[Exception], ...] = (zlib.error, lzma.LZMAError, OSError)
        self._codec: Any
        if method == "zstd":
            import zstandard

            self._codec = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            self.errors = (zstandard.ZstdError,)
            self.decompress = self._decompress_zstd
        elif method == "gzip":
            self._codec = zlib.decompressobj(wbits=31)
            self.decompress = self._decompress_gzip
        else:
            self._codec = bz2.BZ2Decompressor() if method == "bz2" else lzma.LZMADecompressor()
            self.decompress = self._decompress_buffered

    @property
    def ended(self) -> bool:
        return bool(self._codec.eof)

    def _decompress_gzip(self, data: bytes) -> _Output:
        while not self.ended and (piece := self._codec.decompress(data, _PIECE)):
            yield piece
            data = self._codec.unconsumed_tail
        return bytes(self._codec.unused_data)

    def _decompress_buffered(self, data: bytes) -> _Output:
        yield self._codec.decompress(data, _PIECE)
        while not self.ended and not self._codec.needs_input:
            yield self._codec.decompress(b"", _PIECE)
        return bytes(self._codec.unused_data)

    def _decompress_zstd(self, data: bytes) -> _Output:
        # This codec takes no limit on its output, so the input is limited: 2 KiB give at most 64 MiB.
        for start in range(0, len(data), 2048):
            yield self._codec.decompress(data[start : start + 2048])
            if self.ended:
                return bytes(self._codec.unused_data) + data[start + 2048 :]
        return b""
