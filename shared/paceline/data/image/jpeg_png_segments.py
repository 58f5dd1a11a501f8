"""Walks the segments of a JPEG and the chunks of a PNG, without decoding either.

That tells in microseconds whether a file is whole, and sets its pixels apart from its metadata, which
viewers ignore when it is broken.
"""

import struct
import zlib
from typing import NamedTuple

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_PNG_NEEDED = (b"IHDR", b"PLTE", b"IDAT")
_PNG_WANTED = (b"tRNS", b"eXIf")
_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_APP1, _QUANTIZATION, _SCAN = 0xE1, 0xDB, 0xDA
_END_OF_IMAGE = b"\xff\xd9"


class Jpeg(NamedTuple):
    width: int
    height: int
    mode: str
    height_at: int
    """The offset of the two bytes that hold the height."""
    exif: bytes


def scan_jpeg(data: bytes) -> Jpeg | None:
    """None unless this is a whole JPEG of the usual sort: 8 bits, and grey or three colours."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, exif, has_tables = 2, 0, b"", False
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _SCAN:
            is_whole = frame and has_tables and data.rfind(_END_OF_IMAGE, end) > 0
            return _describe_frame(data, frame, exif) if is_whole else None
        if marker in _FRAMES:
            frame = at + 4
        elif marker == _APP1 and not exif and data.startswith(b"Exif\0\0", at + 4):
            exif = data[at + 4 : end]
        has_tables |= marker == _QUANTIZATION
        at = end
    return None


def _describe_frame(data: bytes, frame: int, exif: bytes) -> Jpeg | None:
    bits, height, width, components = struct.unpack_from(">BHHB", data, frame)
    if bits != 8 or not height or not width or components not in (1, 3):
        return None
    return Jpeg(width, height, "L" if components == 1 else "RGB", frame + 1, exif)


def strip_png(data: bytes) -> bytes:
    """The PNG with only the chunks that decide what is shown. Raises ValueError if they are damaged."""
    view = memoryview(data)
    kept = [view[: len(PNG_SIGNATURE)]]
    at = len(PNG_SIGNATURE)
    while at + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"IEND":
            return b"".join((*kept, view[at : at + 12]))
        chunk, at = view[at : at + length + 12], at + length + 12
        if name in _PNG_NEEDED + _PNG_WANTED and at <= len(data):
            if zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
                kept.append(chunk)
            elif name in _PNG_NEEDED:
                raise ValueError(f"the checksum of its {name.decode()} chunk is wrong")
    raise ValueError("it ends too soon")
