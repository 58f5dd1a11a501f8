"""Finds where records start in a CSV file without parsing it.

Where every quote opens a field, closes one or is doubled, a newline ends a record exactly when an even
number of quotes precede it. One pass at the speed of a search checks the first and counts for the second.
"""

import codecs

import numpy as np

from paceline.data.formats.base import File, Query
from paceline.data.formats.spans import LINE, next_boundary
from paceline.storage.urls import is_url

_LARGEST_SCANNED = 1 << 30
_QUOTE, _NEWLINE = ord('"'), ord("\n")


def is_well_quoted(lines: bytes, delimiter: str, *, inside: bool = False) -> bool:
    """`inside` says that the lines begin within a quoted field."""
    data = np.frombuffer(b"".join((b"\n", lines, b"\n")), np.uint8)
    quotes = np.flatnonzero(data == _QUOTE)
    opening, closing = quotes[int(inside) :: 2], quotes[int(not inside) :: 2]
    edge = np.zeros(256, np.bool_)
    edge[list(b'"\r\n' + delimiter.encode())] = True
    return bool(edge[data[opening - 1]].all() and edge[data[closing + 1]].all())


def find_cuts(file: File, query: Query, unit_bytes: int) -> list[int] | None:
    """The offsets between units, ends included; None unless the file is local, modest and well quoted."""
    size = file.size or 0
    is_modest = 2 * unit_bytes <= size <= _LARGEST_SCANNED
    if not (file.seekable and is_modest) or file.layout["runs"] or is_url(file.path):
        return None
    cuts = [max(file.layout["header_place"], len(codecs.BOM_UTF8) if file.encoding == "utf-8-sig" else 0)]
    inside = False
    with query.open(file) as stream:
        offset = cuts[0]
        while offset < size:
            farthest = min(offset + unit_bytes + query.record_limit, size)
            stop = next_boundary(stream, offset + unit_bytes, farthest, LINE)
            if stop is None and farthest < size:
                return None
            stream.seek(offset)
            lines = stream.read((stop or size) - offset)
            if b'"' in lines and not is_well_quoted(lines, file.layout["delimiter"], inside=inside):
                return None
            if inside and (end := _first_record_end(lines)):
                cuts.append(offset + end)
            inside ^= lines.count(b'"') % 2 == 1
            offset += len(lines)
            if not inside and offset > cuts[-1]:
                cuts.append(offset)
    return None if inside else cuts


def _first_record_end(lines: bytes) -> int | None:
    """For lines that begin within a quoted field."""
    data = np.frombuffer(lines, np.uint8)
    newlines = np.flatnonzero(data == _NEWLINE)
    outside = newlines[np.searchsorted(np.flatnonzero(data == _QUOTE), newlines) % 2 == 1]
    return int(outside[0]) + 1 if len(outside) else None
