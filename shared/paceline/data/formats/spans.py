"""Reads a text file, however it was saved, as spans of UTF-8 that hold whole records.

A seekable file is cut into byte ranges, each moved up to the next boundary between records. The same
rule moves a range's end and the next one's start, so the units tile the file. Any other file is one unit.

A shuffle keeps hundreds of units open, so no stage holds on to what it has handed over: the next read then
finds that memory still in the cache. Hence `starmap`, where a generator's variables would keep a piece alive.
"""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat, starmap, takewhile
from typing import BinaryIO

import numpy as np

from paceline.base.errors import InputError
from paceline.data.formats.base import File, Query
from paceline.data.records import Places
from paceline.data.rows import NumpyArray
from paceline.storage.compression import decompress
from paceline.storage.urls import WITHIN, is_url

_FIRST_READ = 1 << 15  # For a first look, or a lookup by place, which want only a few records.
_READ = 1 << 18
_OVERLAP = 256
_LARGEST_RECORD = 1 << 30


class Boundary:
    """What ends a record. It matches fewer than `_OVERLAP` bytes, which end in `last`."""

    def __init__(self, pattern: bytes, last: bytes = b"\n") -> None:
        self._last = last
        self.search = re.compile(pattern).search
        self._match_last = re.compile(b"(?s).*" + pattern).match

    def end_of_first(self, data: bytes) -> int | None:
        match = self.search(data)
        return match.end() if match else None

    def end_of_last(self, data: bytes) -> int | None:
        match = self._match_last(data, 0, data.rfind(self._last) + len(self._last))
        return match.end() if match else None


LINE = Boundary(rb"\n")
BLANK_LINE = Boundary(rb"\n[ \t\r]{0,200}\n")


def cut_into_ranges(file: File, unit_bytes: int) -> File:
    if not file.seekable:
        return file
    units = max(1, round((file.size or 0) / unit_bytes))
    return replace(file, counts="byte", units=units)


def read_text(file: File, query: Query) -> Iterator[bytes]:
    """The whole file as UTF-8, in pieces that end anywhere."""
    with query.open(file) as stream:
        pieces = _read_pieces(stream, _FIRST_READ)
        if file.compression:
            pieces = decompress(pieces, file.compression, file.path)
        if file.encoding != "utf-8":
            pieces = _transcode(pieces, file)
        yield from (piece.replace(b"\r", b"\n") for piece in pieces) if file.newline == "\r" else pieces


def read_head(file: File, query: Query, size: int | None = None) -> bytes:
    """Its start, to judge it by. Of a remote file that is less, since there may be thousands."""
    head, size = bytearray(), size or (_FIRST_READ if is_url(file.path) else _READ)
    for piece in read_text(file, query):
        head += piece
        if len(head) >= size:
            break
    return bytes(head[:size])


def open_seekable(file: File, query: Query) -> BinaryIO:
    """For a binary format. What is compressed cannot be entered midway, and so is held whole."""
    if file.compression or WITHIN in file.path:
        return io.BytesIO(b"".join(read_text(file, query)))
    return query.open(file)


def read_spans(
    file: File, query: Query, unit: int, start: int, boundary: Boundary
) -> Iterator[tuple[int, bytes]]:
    """Each span with the place of its first byte. An oversized record arrives cut, but still oversized."""
    if file.counts != "byte":
        yield from _whole_records(read_text(file, query), boundary, file, query, 1, start)
        return
    with query.open(file) as stream:
        begin, end = _unit_range(stream, file, unit, start, boundary)
        stream.seek(begin)
        pieces = _read_pieces(stream, _FIRST_READ if start else _READ, end)
        yield from _whole_records(pieces, boundary, file, query, begin, start)


def read_lines(file: File, query: Query, unit: int, start: int) -> Iterator[tuple[Places, list[bytes]]]:
    """Lines without their "\\n", but with any "\\r"."""

    def split(place: int, span: bytes) -> tuple[Places, list[bytes]]:
        ends = _newlines(span if span.endswith(b"\n") else span + b"\n")
        begins = np.concatenate(([0], ends[:-1] + 1))
        lines = [span[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]
        return place + (begins if file.counts == "byte" else np.arange(len(lines))), lines

    return starmap(split, read_spans(file, query, unit, start, LINE))


def _newlines(data: bytes) -> NumpyArray:
    """Where they are. This is several times as fast as `bytes.split` and `bytes.count`."""
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


def _read_pieces(stream: BinaryIO, first_size: int, end: int = 1 << 62) -> Iterator[bytes]:
    sizes = chain([first_size], repeat(_READ))
    pieces = (stream.read(min(size, end - stream.tell())) if stream.tell() < end else b"" for size in sizes)
    return takewhile(bool, pieces)


def error_handler(encoding: str) -> str:
    """Damage that the codec can pass on comes out as invalid UTF-8, and so as one bad record."""
    return "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"


def _transcode(pieces: Iterator[bytes], file: File) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(file.encoding)(error_handler(file.encoding))
    try:
        for piece in pieces:
            yield decoder.decode(piece).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeError as error:
        raise InputError(f"{file.path} is cut short, or is not in {file.encoding}: {error}") from None


def _unit_range(stream: BinaryIO, file: File, unit: int, start: int, boundary: Boundary) -> tuple[int, int]:
    size = file.size or 0
    if cuts := file.layout.get("cuts"):
        return start or cuts[unit], cuts[unit + 1]
    low, high = size * unit // file.units, size * (unit + 1) // file.units
    if start or unit == 0:
        begin = start or (len(codecs.BOM_UTF8) if file.encoding == "utf-8-sig" else 0)
    elif (found := next_boundary(stream, low, high, boundary)) is not None:
        begin = found
    else:
        return high, high
    return begin, next_boundary(stream, high, size, boundary) or size


def next_boundary(stream: BinaryIO, low: int, high: int, boundary: Boundary) -> int | None:
    """The end of the first boundary that starts in [low, high)."""
    step = 4096
    while low < high:
        stream.seek(low)
        match = boundary.search(stream.read(step + _OVERLAP))
        if match and match.start() < step:
            return low + match.end() if low + match.start() < high else None
        low += step
        step = min(4 * step, _READ)
    return None


def _whole_records(
    pieces: Iterator[bytes], boundary: Boundary, file: File, query: Query, place: int, start: int
) -> Iterator[tuple[int, bytes]]:
    """Regroup pieces, which begin at `place`, into spans that end at boundaries and not before `start`."""
    held: list[bytes] = []
    tail = b""
    length = lines = 0  # Of the span so far, with whatever part of it was too much to hold.
    most = query.record_limit + _READ
    for piece in pieces:
        while piece:
            end = (boundary.end_of_first if length > most else boundary.end_of_last)(tail + piece)
            cut = end - len(tail) if end else len(piece)
            if length <= most:
                held.append(piece[:cut])
            elif length > max(_LARGEST_RECORD, most):
                raise InputError(f"{file.path} has a record of over {length:,} bytes; check its file_type")
            length += cut
            lines += 0 if file.counts == "byte" else len(_newlines(piece[:cut]))
            piece, tail = piece[cut:], b"" if end else (tail + piece[-_OVERLAP:])[-_OVERLAP:]
            if end:
                after = place + (length if file.counts == "byte" else lines)
                if after >= start:
                    yield place, _drain(held)
                place, held, length, lines = after, [], 0, 0
    if held:
        yield place, _drain(held)


def _drain(pieces: list[bytes]) -> bytes:
    joined = b"".join(pieces)
    pieces.clear()
    return joined
