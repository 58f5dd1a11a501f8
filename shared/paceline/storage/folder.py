"""A folder, local or remote, in which a file is either whole or absent."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from paceline.base.errors import JobError
from paceline.base.url_secrets import conceal
from paceline.storage.urls import locate

_UPLOAD_BLOCK_BYTES = 16 << 20
_RESERVED_BYTES = 64 << 10


def open_folder(location: str) -> "Folder":
    location = conceal(location)
    filesystem, path = locate(location)
    return LocalFolder(path) if "file" in filesystem.protocol else Folder(location)


class Folder:
    """On an object store, where an upload appears only once it is complete. Failures are OSErrors."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._filesystem, self._root = locate(self.location or "/")

    def url(self, name: str) -> str:
        return f"{self.location}/{name}"

    def local_path(self, name: str) -> Path | None:
        return None

    def exists(self, name: str) -> bool:
        with self._as_os_error():
            return bool(self._filesystem.exists(f"{self._root}/{name}"))

    def names(self, name: str) -> list[str]:
        """The names of the visible entries of a subfolder."""
        with self._as_os_error(), suppress(FileNotFoundError):
            paths = self._filesystem.ls(f"{self._root}/{name}", detail=False)
            found = (path.rstrip("/").rpartition("/")[2] for path in paths)
            return sorted(name for name in found if not name.startswith("."))
        return []

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        """The bytes from `start` to `stop`, as in a slice, or None if there is no such file."""
        path = f"{self._root}/{name}"
        with self._as_os_error(), suppress(FileNotFoundError):
            try:
                return bytes(self._filesystem.cat_file(path, start=start, end=stop))
            except OSError:  # An object store refuses a range that starts at the end.
                if start is None or start < self._filesystem.size(path):
                    raise
                return b""
        return None

    def lines(self, name: str) -> Iterator[bytes]:
        with (
            self._as_os_error(),
            suppress(FileNotFoundError),
            self._filesystem.open(f"{self._root}/{name}") as file,
        ):
            for line in file:
                yield line
                if not line.endswith(b"\n"):  # It is being written, and its rest would seem a line too.
                    return

    def blocks(self, name: str) -> Iterator[bytes]:
        with self._as_os_error(), self._filesystem.open(f"{self._root}/{name}") as file:
            yield from iter(lambda: file.read(_UPLOAD_BLOCK_BYTES), b"")

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with self._as_os_error():
            self._filesystem.pipe_file(f"{self._root}/{name}", data)

    def reserve(self, name: str) -> None:
        """Set room aside for a small file that must be written even if the disk has filled by then."""

    def write_reserved(self, name: str, data: bytes) -> None:
        self.write(name, data)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists. Of racing callers with different `data`, exactly one gets True."""
        if self.exists(name):
            return False
        try:
            with self._as_os_error():
                self._filesystem.pipe_file(f"{self._root}/{name}", data, mode="create")
        except OSError as error:
            # A store's client repeats a put whose answer was lost, and is then refused for its own file.
            if (found := self.read(name)) is None and not isinstance(error, FileExistsError):
                raise
            return found == data
        return True

    @contextmanager
    def writer(self, name: str) -> Iterator[BinaryIO]:
        """Stream a file, which appears if the block ends without an error."""
        from fsspec.spec import AbstractBufferedFile

        with self._as_os_error():
            path = f"{self._root}/{name}"
            file = self._filesystem.open(path, "wb", block_size=_UPLOAD_BLOCK_BYTES, autocommit=False)
            try:
                yield file
            except BaseException:
                if isinstance(file, AbstractBufferedFile):
                    file.closed = True  # Azure's commits as it closes, whatever `autocommit` says.
                file.discard()
                raise
            file.close()
            file.commit()

    def remove(self, name: str) -> None:
        with self._as_os_error(), suppress(FileNotFoundError):
            self._filesystem.rm(f"{self._root}/{name}", recursive=True)

    def remove_temporary_files(self) -> None:
        """Delete the temporary files of writers that were killed. No writer may be alive."""

    @contextmanager
    def _as_os_error(self) -> Iterator[None]:
        """Each store's client has exceptions of its own, for no network or no credentials."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or type(error).__module__.startswith(("builtins", "paceline")):
                raise
            raise OSError(f"{self.location}: {error}") from error


class LocalFolder(Folder):
    """On a file system, where a file is written under a hidden name and then moved into place."""

    def local_path(self, name: str) -> Path:
        return Path(self._root, name)

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with self.writer(name, durable) as file:
            file.write(data)

    def reserve(self, name: str) -> None:
        if not self.exists(f".{name}.reserved"):
            self.write(f".{name}.reserved", b" " * _RESERVED_BYTES, durable=False)

    def write_reserved(self, name: str, data: bytes) -> None:
        reserved = self.local_path(f".{name}.reserved")
        try:
            with reserved.open("r+b") as file:
                file.write(data)
                file.truncate()
                os.fsync(file.fileno())
            reserved.replace(self.local_path(name))
        except FileNotFoundError:
            self.write(name, data)

    def create(self, name: str, data: bytes) -> bool:
        """Unlike the rest, this file is empty for a moment, since not every file system has hard links."""
        path = self.local_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), path.open("xb") as file:
            file.write(data)
            return True
        return False

    def remove(self, name: str) -> None:
        path = self.local_path(name)
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def remove_temporary_files(self) -> None:
        for temporary in list(Path(self._root).rglob(f".*.{'[0-9a-f]' * 8}.draft")):
            temporary.unlink(missing_ok=True)

    @contextmanager
    def writer(self, name: str, durable: bool = True) -> Iterator[BinaryIO]:
        path = self.local_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = temporary_path_for(path)
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        if durable:
            _sync_folder(path.parent)


def inside(name: str) -> str:
    """Refuse a name, from another process, that would lead out of its folder."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise JobError(f"the file {name!r} would lie outside its folder")
    return name


def temporary_path_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
