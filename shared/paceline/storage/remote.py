"""A remote file as a seekable stream of ranged reads, which are retried where they stopped."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import tenacity

from paceline.base.errors import InputError, JobError
from paceline.base.events import warn
from paceline.base.retries import RetryLater, retry_policy
from paceline.storage.seekable import SeekableFile
from paceline.storage.urls import locate

T = TypeVar("T")

TRIES, _TRIES_AT_FIRST_CONTACT = 8, 5
FIRST_PAUSE_SECONDS = 0.125
_MOST_RETRY_AFTER_SECONDS = 900.0
_MOST_READ_AHEAD = 2 << 20
_VERSION_KEYS = ("ETag", "etag", "mtime", "last_modified", "modify")
"""What one file system or another calls a file's version."""


class TransientError(RetryLater):
    """A read failed in a way that another try may not."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause, min(retry_after, _MOST_RETRY_AFTER_SECONDS))


def with_retries(action: Callable[[], T], name: str, *, first_contact: bool = False) -> T:
    """A location that fails at `first_contact` is probably wrong, so that gives up sooner, as a mistake."""
    tries = min(TRIES, _TRIES_AT_FIRST_CONTACT) if first_contact else TRIES
    policy = retry_policy(
        TransientError,
        first_pause=FIRST_PAUSE_SECONDS,
        longest_pause=8.0,
        tries=tries,
        on_failure=lambda error, pause: warn(
            f"reading {name!r} failed ({error}); trying again in {pause:.1f} s"
        ),
    )
    try:
        return tenacity.Retrying(**policy)(action)
    except TransientError as error:
        kind = InputError if first_contact else JobError
        raise kind(f"cannot read {name}, after {tries} tries: {error}") from None


class RemoteFile(SeekableFile):
    """Reads further ahead the longer that reading stays sequential. A subclass makes the requests."""

    def __init__(self, name: str, expected_size: int | None) -> None:
        super().__init__(name, expected_size)
        self._size: int | None = None
        self._version = ""
        self._buffer_start, self._buffer = 0, b""

    def size(self, *, first_contact: bool = False) -> int | None:
        """The file's length, if the server tells it."""
        if self._size is None:
            with_retries(self._fetch_metadata, self._name, first_contact=first_contact)
        return self._size

    def version(self) -> str:
        """The server's tag of this version of the file, or its time. It may have neither."""
        self.size()
        return self._version

    def read(self, count: int = -1) -> bytes:
        if count < 0:
            return b"".join(iter(lambda: self.read(_MOST_READ_AHEAD), b""))
        pieces = []
        while count and (piece := self._read_some(count)):
            pieces.append(piece)
            self._position += len(piece)
            count -= len(piece)
        return b"".join(pieces)

    def _read_some(self, count: int) -> bytes:
        offset = self._position - self._buffer_start
        if not 0 <= offset < len(self._buffer):
            ahead = min(2 * offset, _MOST_READ_AHEAD) if offset == len(self._buffer) else 0
            fetched = with_retries(lambda: self._fetch(self._position, max(count, ahead)), self._name)
            if self._expected_size is not None:
                self._check_size(self.size())
            self._buffer_start, self._buffer, offset = self._position, fetched, 0
        return self._buffer[offset : offset + count]

    @abstractmethod
    def _fetch_metadata(self) -> None:
        """Set `_size` and `_version`."""

    @abstractmethod
    def _fetch(self, start: int, count: int) -> bytes:
        """Between 1 and `count` bytes from `start` on, or none at the end of the file."""


class FsspecFile(RemoteFile):
    def __init__(self, name: str, expected_size: int | None) -> None:
        super().__init__(name, expected_size)
        self._filesystem, self._path = locate(name)

    def _fetch_metadata(self) -> None:
        with classify_fsspec_errors(self._name):
            info = self._filesystem.info(self._path)
            self._size = int(info["size"])
        self._version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")

    def _fetch(self, start: int, count: int) -> bytes:
        end = min(start + count, self.size() or 0)
        with classify_fsspec_errors(self._name):
            return bytes(self._filesystem.cat_file(self._path, start=start, end=end)) if start < end else b""


@contextmanager
def classify_fsspec_errors(location: str) -> Iterator[None]:
    """Each back end has error classes of its own. They become InputError or TransientError."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{location} does not exist; check the URL") from None
    except Exception as error:
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            raise InputError(f"no access to {location} ({error}); check your credentials") from None
        raise TransientError(f"{type(error).__name__}: {error}") from None
