"""A remote file as a seekable stream of ranged reads, which are retried where they stopped."""

import logging
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from paceline.base.errors import InputError, JobError
from paceline.storage.seekable import SeekableFile
from paceline.storage.urls import locate

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_DELAYS = (0.0, 0.1, 0.3, 1.0, 2.0, 4.0, 8.0)
_LONGEST_PAUSE_SECONDS = 900.0
_MOST_AHEAD = 2 << 20
_STAMP_KEYS = ("ETag", "etag", "mtime", "last_modified", "modify")
"""What one file system or another calls a file's version."""


class TransientError(Exception):
    """A read failed in a way that another try may not."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after
        """The seconds that the server has asked to be left alone."""


class Ranges(Protocol):
    def size(self) -> int | None:
        """The file's length, if the server tells it."""

    def stamp(self) -> str:
        """The server's tag of this version of the file, or its time. It may have neither."""

    def read(self, start: int, count: int) -> bytes:
        """Between 1 and `count` bytes from `start` on, or none at the end of the file."""

    def close(self) -> None: ...


def with_retries(action: Callable[[], T], name: str, *, first_contact: bool = False) -> T:
    """A location that fails at `first_contact` is probably wrong, so that gives up sooner, as a mistake."""
    delays = RETRY_DELAYS[:4] if first_contact else RETRY_DELAYS
    for delay in delays:
        try:
            return action()
        except TransientError as error:
            pause = max(delay, min(error.retry_after, _LONGEST_PAUSE_SECONDS))
            log.warning("reading %r failed (%s); trying again in %g s", name, error, pause)
            time.sleep(pause)
    try:
        return action()
    except TransientError as error:
        kind = InputError if first_contact else JobError
        raise kind(f"cannot read {name}, after {len(delays) + 1} tries: {error}") from None


class RemoteFile(SeekableFile):
    """Reads further ahead the longer that reading stays sequential."""

    def __init__(self, ranges: Ranges, name: str, size: int | None = None) -> None:
        super().__init__(name, size)
        self._ranges = ranges
        self._buffer_start = 0
        self._buffer = b""

    def size(self, *, first_contact: bool = False) -> int | None:
        return with_retries(self._ranges.size, self._name, first_contact=first_contact)

    def stamp(self) -> str:
        return with_retries(self._ranges.stamp, self._name)

    def read(self, count: int = -1) -> bytes:
        if count < 0:
            return b"".join(iter(lambda: self.read(_MOST_AHEAD), b""))
        pieces = []
        while count and (piece := self._read_some(count)):
            pieces.append(piece)
            self._position += len(piece)
            count -= len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        self._ranges.close()
        super().close()

    def _read_some(self, count: int) -> bytes:
        offset = self._position - self._buffer_start
        if not 0 <= offset < len(self._buffer):
            ahead = min(2 * offset, _MOST_AHEAD) if offset == len(self._buffer) else 0
            fetched = with_retries(lambda: self._ranges.read(self._position, max(count, ahead)), self._name)
            if self._expected_size is not None:
                self._check_size(self.size())
            self._buffer_start, self._buffer, offset = self._position, fetched, 0
        return self._buffer[offset : offset + count]


class FsspecRanges:
    def __init__(self, location: str) -> None:
        self._location = location
        self._filesystem, self._path = locate(location)
        self._size: int | None = None

    def size(self) -> int:
        if self._size is None:
            self._size = int(call_filesystem(lambda: self._filesystem.size(self._path), self._location))
        return self._size

    def stamp(self) -> str:
        info = call_filesystem(lambda: self._filesystem.info(self._path), self._location)
        return next((str(info[key]) for key in _STAMP_KEYS if info.get(key)), "")

    def read(self, start: int, count: int) -> bytes:
        end = min(start + count, self.size())
        if start >= end:
            return b""
        return bytes(
            call_filesystem(
                lambda: self._filesystem.cat_file(self._path, start=start, end=end), self._location
            )
        )

    def close(self) -> None:
        pass


def call_filesystem(action: Callable[[], T], location: str) -> T:
    """Sort the errors of an fsspec back end, each of which has classes of its own, into two kinds."""
    try:
        return action()
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{location} does not exist; check the URL") from None
    except Exception as error:
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            raise InputError(f"no access to {location} ({error}); check your credentials") from None
        raise TransientError(f"{type(error).__name__}: {error}") from None
