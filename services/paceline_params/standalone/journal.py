"""The calls that have changed a standalone shard since it last wrote all its tables.

A call is appended before it is answered. An entry is two little-endian u64, the sizes of the encoded call and
of its payload, and then those. One that a kill has cut short was never answered, and does not count.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from paceline.wire.codec import decode, encode
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Call

_SIZES = struct.Struct("<QQ")
_CHANGING = (
    calls.CreateTable
    | calls.AdvanceStep
    | calls.ShrinkTable
    | calls.PushSparseParam
    | calls.PushSparseGradient
    | calls.PushDenseParam
    | calls.PushDenseGradient
)


def changes_tables(call: Call) -> bool:
    return isinstance(call, _CHANGING) or (isinstance(call, calls.PullSparse) and call.training)


class Journal:
    def __init__(self, path: Path) -> None:
        self.size = 0
        """Of the entries that this process has read or written."""
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND)

    def new_entries(self) -> Iterator[tuple[Call, memoryview]]:
        while len(head := os.pread(self._descriptor, _SIZES.size, self.size)) == _SIZES.size:
            call_size, payload_size = _SIZES.unpack(head)
            if (end := self.size + _SIZES.size + call_size + payload_size) > os.fstat(
                self._descriptor
            ).st_size:
                return
            os.preadv(
                self._descriptor,
                [raw := bytearray(call_size), payload := bytearray(payload_size)],
                self.size + _SIZES.size,
            )
            call, self.size = decode(bytes(raw)), end
            assert isinstance(call, Call)
            yield call, memoryview(payload)

    def drop_the_rest(self) -> None:
        os.ftruncate(self._descriptor, self.size)

    def append(self, call: Call, payload: memoryview) -> None:
        raw = encode(call.model_copy(update={"data": b""}))
        parts: list[bytes | memoryview] = [_SIZES.pack(len(raw), len(payload)), raw, payload]
        if (written := os.writev(self._descriptor, parts)) < _SIZES.size + len(raw) + len(payload):
            self.drop_the_rest()
            raise OSError("the disk is full")
        self.size += written

    def close(self) -> None:
        os.close(self._descriptor)
