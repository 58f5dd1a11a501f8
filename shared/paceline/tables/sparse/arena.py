"""Address space that becomes memory only where it is touched, so an array in it grows without moving."""

import ctypes
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress

import numpy as np
import psutil

_LEAST = 1 << 24
_SPILL_BYTES = 1 << 20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000 if sys.platform == "linux" else 0
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
"""Reserved, two arenas side by side would count as more than the machine has, and a fork would fail."""


class Arena:
    in_memory = sys.maxsize
    """Where the part that lies on disk begins."""

    def __init__(self, size: int = 0) -> None:
        """By default as large as the machine's memory, or as the system allows."""
        size = (size or psutil.virtual_memory().total) // _LEAST * _LEAST
        while True:
            try:
                self._memory = mmap.mmap(-1, size, flags=_FLAGS)
                break
            except OSError:
                if size <= _LEAST:
                    raise
                size //= 2
        with suppress(AttributeError, OSError):  # Without huge pages, random access is only slower.
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(self._memory, np.uint8)

    def release(self, start: int, stop: int) -> None:
        """Give back the whole pages within these bytes. What they held is undefined from then on."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if start < stop:
            self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


class SpillingArena(Arena):
    """Its end is a temporary file, which the system caches only as far as it has memory to spare."""

    def __init__(self) -> None:
        super().__init__(psutil.virtual_memory().total + shutil.disk_usage(tempfile.gettempdir()).total)
        self._file, self._used, self._allocated = tempfile.TemporaryFile(), 0, 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def reserve(self, size: int, in_memory: int) -> None:
        """Before the first `size` bytes are used. A full disk raises here, and not as a crash."""
        edge, descriptor = in_memory // mmap.PAGESIZE * mmap.PAGESIZE, self._file.fileno()
        if size > edge and edge < self.in_memory - _SPILL_BYTES:
            self._file.seek(edge)
            self._file.write(self.bytes[edge : min(self._used, self.in_memory)].data)
            self._file.flush()
            self._map_file(edge, min(self.in_memory, len(self.bytes)))
            self.in_memory, self._allocated = edge, edge
        if size > self._allocated >= self.in_memory:
            os.posix_fallocate(descriptor, self._allocated, size + _SPILL_BYTES - self._allocated)
            self._allocated = size + _SPILL_BYTES
        self._used = size

    def _map_file(self, start: int, stop: int) -> None:
        """Python's mmap cannot choose an address."""
        call, address = ctypes.CDLL(None, use_errno=True).mmap, self.bytes.ctypes.data + start
        call.restype = ctypes.c_void_p
        call.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if call(address, stop - start, access, flags, self._file.fileno(), start) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._memory.madvise(mmap.MADV_RANDOM, start, stop - start)
