"""The files that a command writes for its user. None is overwritten unless the user asked for that."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from paceline.base.errors import InputError
from paceline.storage.folder import Folder, open_folder
from paceline.storage.urls import anchor

Contents = Callable[[], Iterable[bytes | memoryview]]
"""Each call yields the file's bytes from the start, so a large file need not be held in memory."""


def write_files(folder: Folder, files: Mapping[str, Contents], *, overwrite: bool) -> str:
    """Returns the SHA-256 of all the files, end to end. If one may not be overwritten, none is written."""
    if not overwrite and (taken := first_conflict(folder, files)):
        raise already_there(folder.url(taken))
    sha256 = hashlib.sha256()
    for name, contents in files.items():
        with folder.writer(name) as file:
            for data in contents():
                sha256.update(data)
                file.write(data)
    return sha256.hexdigest()


def write_file(location: str, data: bytes, *, overwrite: bool) -> str:
    """Returns its absolute name."""
    folder, name = split_location(location)
    with explain_write_errors(location):
        write_files(folder, {name: lambda: [data]}, overwrite=overwrite)
    return folder.url(name)


def check_can_write(location: str, *, overwrite: bool) -> None:
    """Fail early if the file exists: before work that is slow, or whose result differs each time."""
    folder, name = split_location(location)
    with explain_write_errors(location):
        if not overwrite and folder.exists(name):
            raise already_there(location)


def first_conflict(folder: Folder, files: Mapping[str, Contents]) -> str | None:
    """The first file that exists with other contents. Writing the same bytes again loses nothing."""
    existing = (name for name in files if folder.exists(name))
    return next(
        (name for name in existing if sha256_of(folder.blocks(name)) != sha256_of(files[name]())), None
    )


def sha256_of(pieces: Iterable[bytes | memoryview]) -> str:
    sha256 = hashlib.sha256()
    for piece in pieces:
        sha256.update(piece)
    return sha256.hexdigest()


def split_location(location: str) -> tuple[Folder, str]:
    folder, _, name = anchor(location, Path()).rpartition("/")
    return open_folder(folder or "/"), name


def already_there(location: str) -> InputError:
    return InputError(f"{location} exists already. Name another place, or give --overwrite.")


@contextmanager
def explain_write_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {location}: {error}. Name another place.") from None
