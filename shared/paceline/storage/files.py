"""Finds and opens data files, wherever they lie."""

import glob
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import BinaryIO, cast

from paceline.base.errors import InputError
from paceline.base.url_secrets import reveal
from paceline.storage.archives import Archive
from paceline.storage.hub import expand_hub, is_hub_dataset, open_hub_file
from paceline.storage.local import LocalFile
from paceline.storage.remote import FsspecFile, RemoteFile, classify_fsspec_errors, with_retries
from paceline.storage.urls import WITHIN, is_url, locate

Sizes = dict[str, int | None]
"""Files by location. A size is None where a server does not tell it."""

_NUMBERED = re.compile(r"\{(\d+)\.\.(\d+)\}")
"""As in WebDataset's shard-{000..009}.tar."""


def expand(location: str, cache_dir: str | None = None) -> Sizes:
    """The files that a file, folder or glob stands for, in natural order (day_2 before day_10)."""
    found: Sizes
    if (numbers := _NUMBERED.search(location)) and not os.path.lexists(location):
        first, last = numbers.groups()
        padded = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
        parts = (expand(location.replace(numbers[0], each, 1), cache_dir) for each in padded)
        found = {name: size for part in parts for name, size in part.items()}
    elif WITHIN in location:
        found = _expand_archives(location, cache_dir)
    elif not is_url(location):
        found = {str(path): _local_size(path) for path in _expand_local(Path(location))}
    elif is_hub_dataset(location):
        found = dict(expand_hub(location))
    elif _is_http(location):
        found = {location: size_of(location, cache_dir)}
    else:
        found = with_retries(lambda: _expand_fsspec(location), location, first_contact=True)
    if not found:
        raise InputError(f"no file matches {location}; check the path")
    if undecodable := next((name for name in found if re.search("[\ud800-\udfff]", name)), None):
        raise InputError(f"the name of {undecodable!a} is not UTF-8; rename it")
    return {name: found[name] for name in sorted(found, key=natural_order)}


def natural_order(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def size_of(location: str, cache_dir: str | None = None) -> int | None:
    if WITHIN in location:
        archive, _, member = location.rpartition(WITHIN)
        if (size := _archive(archive, cache_dir).sizes.get(member)) is None:
            raise InputError(f"{archive} does not hold {member}")
        return size
    if path := _on_disk(location, cache_dir):
        return _local_size(path)
    with _open_remote(location) as remote:
        return remote.size(first_contact=True)


def stamp_of(location: str) -> str:
    """What changes whenever a file is written: its time, or a server's tag. It is empty if there is none."""
    if not is_url(location := location.partition(WITHIN)[0]):
        return str(_stat(Path(location)).st_mtime_ns)
    with _open_remote(location) as remote:
        return remote.version()


def real_paths(paths: Iterable[str]) -> Iterator[str]:
    """With symbolic links followed. Resolving each name by itself would be slow for a million pictures."""
    real_folder = cache(os.path.realpath)
    for path in paths:
        folder, _, name = path.rpartition("/")
        if is_url(path):
            yield path
        else:
            yield os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}"  # noqa: PTH114


def distinct(paths: Iterable[str]) -> list[str]:
    """Of the names that lead to one file through symbolic links, the file's own, or else the first."""
    paths, chosen = list(paths), dict[str, str]()
    for path, real in zip(paths, real_paths(paths), strict=True):
        if real not in chosen or path == real:
            chosen[real] = path
    kept = set(chosen.values())
    return [path for path in paths if path in kept]


def open_file(
    location: str, cache_dir: str | None = None, *, download: bool = True, size: int | None = None
) -> BinaryIO:
    """With a `cache_dir`, a remote file is read from its copy there, which `download` makes if need be.

    Given the `size` that the file should have, every read checks it, and a local file holds no descriptor.
    """
    if WITHIN in location:
        archive, _, member = location.rpartition(WITHIN)
        return cast(BinaryIO, _archive(archive, cache_dir).open(member))
    if cache_dir and download and not _on_disk(location, cache_dir):
        _download(location, _cached_path(location, cache_dir))
    if path := _on_disk(location, cache_dir):
        if size is not None:
            return cast(BinaryIO, LocalFile(str(path), size))
        try:
            return path.open("rb")
        except OSError as error:
            raise InputError(f"cannot read {location}: {error.strerror}") from None
    return cast(BinaryIO, _open_remote(location, size))


def _archive(location: str, cache_dir: str | None) -> Archive:
    return _open_archive(location, cache_dir, "" if is_url(location) else stamp_of(location), os.getpid())


@lru_cache(maxsize=32)
def _open_archive(location: str, cache_dir: str | None, version: str, pid: int) -> Archive:
    """`version` and `pid` keep the cache from returning an older archive, or a parent's connection."""
    return Archive(location, partial(open_file, location, cache_dir, size=size_of(location, cache_dir)))


def _expand_archives(location: str, cache_dir: str | None) -> Sizes:
    from fsspec.utils import glob_translate

    archives, _, pattern = location.rpartition(WITHIN)
    matches, folder = re.compile(glob_translate(pattern or "**")).match, f"{pattern.rstrip('/')}/"
    return {
        archive + WITHIN + member: size
        for archive in expand(archives, cache_dir)
        for member, size in _archive(archive, cache_dir).sizes.items()
        if (member == pattern or matches(member) or member.startswith(folder))
        and not re.search(r"(^|/)(\.|__MACOSX)", member)
    }


def _is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def _on_disk(location: str, cache_dir: str | None) -> Path | None:
    if not is_url(location):
        return Path(location)
    return copy if cache_dir and (copy := _cached_path(location, cache_dir)).exists() else None


def _open_remote(location: str, size: int | None = None) -> RemoteFile:
    if is_hub_dataset(location):
        return open_hub_file(location, size)
    if not _is_http(location):
        return FsspecFile(location, size)
    from paceline.storage.http import HttpFile  # Most jobs never need urllib3, which is slow to import.

    return HttpFile(location, size)


def _cached_path(location: str, cache_dir: str) -> Path:
    name = location.partition("?")[0].rpartition("/")[2][-100:]
    return Path(cache_dir, f"{hashlib.sha256(reveal(location).encode()).hexdigest()[:16]}-{name}")


def _download(location: str, copy: Path) -> None:
    """Several processes may ask at once. One downloads, and a copy appears only when it is whole."""
    import fcntl

    temporary = copy.with_name(f".{copy.name}.partial")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("ab") as target:
            fcntl.flock(target, fcntl.LOCK_EX)
            if copy.exists():
                temporary.unlink(missing_ok=True)
                return
            target.truncate(0)
            with _open_remote(location) as remote:
                shutil.copyfileobj(remote, target, 8 << 20)
            target.flush()
            temporary.rename(copy)
    except OSError as error:
        raise InputError(
            f"cannot keep {location} in {copy.parent}: {error.strerror}; check cache_dir"
        ) from None


def _stat(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _local_size(path: Path) -> int:
    size = _stat(path).st_size
    if not path.is_file():
        raise InputError(f"{path} is not a regular file, so it cannot be read twice; save it to one")
    return size


def _expand_local(path: Path) -> Iterator[Path]:
    if path.exists():
        matches = [path]
    elif not re.search(r"[*?\[]", str(path)):
        raise InputError(f"{path} does not exist; check the path")
    else:
        # Only what follows the folders that exist is a pattern: they may have brackets in their names.
        root = next(folder for folder in path.parents if folder.exists())
        names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        matches = [root / name for name in names]
    for match in matches:
        yield from _walk(match) if match.is_dir() else [match]


def is_loop(folder: Path) -> bool:
    """Whether it is a symbolic link to one of its own parents."""
    return folder.is_symlink() and any(folder.samefile(each) for each in folder.parents)


def _walk(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        visible = (name for name in subfolders if not name.startswith((".", "__MACOSX")))
        subfolders[:] = [name for name in visible if not is_loop(Path(folder, name))]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _expand_fsspec(location: str) -> Sizes:
    with classify_fsspec_errors(location):
        filesystem, path = locate(location)
        if pattern := re.search(r"[*?\[]", path):
            root, entries = path[: pattern.start()].rpartition("/")[0], filesystem.glob(path, detail=True)
            folders = [name for name, entry in entries.items() if entry["type"] == "directory"]
            for folder in () if path.endswith(("**", "**/*")) else folders:
                entries |= filesystem.find(folder, detail=True)
        else:
            root, entries = path, filesystem.find(path, detail=True)
        is_hidden_named = "/." in path[len(root) :]
    server = re.match(r"[^/]+://HIDDEN\d*@[^/]+", location)  # The file system's own names leave it out.
    return {
        server[0] + name if server else filesystem.unstrip_protocol(name): entry["size"]
        for name, entry in entries.items()
        if entry["type"] == "file"
        and not name.endswith("/")
        and (is_hidden_named or "/." not in name[len(root) :])
    }
