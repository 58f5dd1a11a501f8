"""Page-aligned memory, private or shared between the processes of one host.

Shared memory is a memfd that a peer opens through /proc. It has no name in any file system, so the size of
/dev/shm does not limit it and it cannot outlive its processes, however they end. That takes Linux, one user
and one process namespace; anywhere else `attach` finds nothing and TCP takes over.
"""

import ctypes
import mmap
import os
import secrets
import threading
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from paceline.wire.messages.parameters import SegmentRef

_MFD_CLOEXEC = 1


def allocate(size: int) -> memoryview:
    """Private zeros, which take no memory until they are touched."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Where there are no huge pages, it is only slower.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size]


@cache
def reuse_freed_memory() -> None:
    """For a process that moves megabytes over the bus, where each is copied into fresh memory several times.

    glibc returns such blocks to the kernel, and faults them in again, until it has seen a larger one freed.
    From then on it keeps up to twice that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 << 20)


class _MappedFile(mmap.mmap):
    descriptor: int


def file_behind(memory: memoryview) -> tuple[int, int] | None:
    """If it lies in a `Segment` of this process: the descriptor and offset at which the kernel finds it."""
    if not isinstance(mapping := memory.obj, _MappedFile):
        return None
    start, first = (np.frombuffer(each, np.uint8).ctypes.data for each in (memory, mapping))
    return mapping.descriptor, start - first


class Segment:
    """Zeros that this process writes and others may read. `ref` is None where memory cannot be shared."""

    def __init__(self, size: int) -> None:
        self.ref: SegmentRef | None = None
        name = f"paceline-{secrets.token_hex(16)}"
        if (descriptor := _create_memfd(name)) < 0:
            self.memory = allocate(size)
            return
        os.ftruncate(descriptor, max(size, 1))
        mapping = _MappedFile(descriptor, 0)
        mapping.descriptor = descriptor
        weakref.finalize(mapping, os.close, descriptor)
        self.memory = memoryview(mapping)[:size]
        self.ref = SegmentRef(pid=os.getpid(), descriptor=descriptor, name=name)


def _create_memfd(name: str) -> int:
    """Negative where there are none. It asks libc, since conda's Pythons lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    return int(create(name.encode(), _MFD_CLOEXEC)) if create else -1


def attach(ref: SegmentRef) -> memoryview | None:
    """A read-only view of another process's segment, if this process can reach it."""
    path, expected = Path(f"/proc/{ref.pid}/fd/{ref.descriptor}"), f"/memfd:{ref.name} (deleted)"
    try:
        if str(path.readlink()) != expected:
            return None
        with path.open("rb", buffering=0) as file:
            # The descriptor may have been closed and reused since it was looked at.
            if str(Path(f"/proc/self/fd/{file.fileno()}").readlink()) != expected:
                return None
            return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    except OSError:
        return None


class BufferPool:
    """Buffers of one size. Writing to a used one is several times faster than touching new pages.

    Any thread may use it.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._free: list[memoryview] = []
        self._holders: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def take(self) -> memoryview:
        with self._lock:
            buffer = self._free.pop() if self._free else allocate(self._size)
            self._holders[buffer.obj] = 1
        return buffer

    def is_own(self, data: memoryview) -> bool:
        return isinstance(data.obj, mmap.mmap) and data.obj in self._holders and len(data) == self._size

    def keep(self, data: memoryview) -> memoryview:
        """A buffer with these bytes, to be given back. One of the pool's own is shared, and not copied."""
        if not self.is_own(data):
            (buffer := self.take())[:] = data
            return buffer
        with self._lock:
            self._holders[data.obj] += 1
        return data

    def give_back(self, buffer: memoryview) -> None:
        with self._lock:
            self._holders[buffer.obj] = holders = self._holders.get(buffer.obj, 1) - 1
            if not holders and len(buffer) == self._size:
                self._free.append(buffer)
