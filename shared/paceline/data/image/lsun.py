"""LSUN: an LMDB database for each class and split, `<class>_{train,val}_lmdb`, whose values are pictures.

Databases are opened read-only and without locks, so any number of processes can read them. A group keeps
every `stride`th key, from which a cursor reaches any picture in a few steps.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import Split
from paceline.data.formats.base import Query
from paceline.data.records import Bad
from paceline.storage.files import distinct
from paceline.storage.urls import is_url

_NAME = re.compile(r"(.+?)(?:_(train|val|test))?(?:_lmdb)?")
_SUFFIX_OF_SPLIT = {"train": "train", "validation": "val", "test": "test"}
_KEYS_KEPT = 4096
_KEYS_CHECKED = 64


def find_databases(location: str) -> list[Path]:
    """The database that `location` is, or those in it or that it matches."""
    if is_url(location):
        return []
    path = Path(location.removesuffix("/data.mdb"))
    if (path / "data.mdb").is_file():
        return [path]
    found = path.glob("*/data.mdb") if path.is_dir() else path.parent.glob(f"{path.name}/data.mdb")
    return sorted(file.parent for file in found)


def scan_databases(location: str, split: Split) -> list[Json]:
    """In a folder of databases, only those of `split` count."""
    databases = find_databases(location)
    if str(Path(location)) == location and Path(location).is_dir() and databases != [Path(location)]:
        databases = [path for path in databases if _parse_name(path)[1] in (None, _SUFFIX_OF_SPLIT[split])]
    if not databases:
        raise InputError(
            f"{location} holds no database for {split}: a folder on this machine, with a data.mdb in it, "
            f"named like bedroom_{_SUFFIX_OF_SPLIT[split]}_lmdb"
        )
    return [_scan(Path(path)) for path in distinct(map(str, databases))]


class LsunPictures:
    def __init__(self, groups: list[Json]) -> None:
        self.change: str | None = None
        self._groups = groups
        self._databases = [_Database.at(Path(group["location"])) for group in groups]
        for group, database in zip(groups, self._databases, strict=True):
            sample = group["keys"][:: len(group["keys"]) // _KEYS_CHECKED + 1]
            with database.cursor() as cursor:
                same_keys = all(cursor.set_key(key.encode("latin-1")) for key in sample)
            if not same_keys or (database.count, database.size) != (group["count"], group["size"]):
                self.change = f"{database.path} is not what this run started with"

    def paths(self) -> list[str]:
        return [f"{group['location']}/data.mdb" for group in self._groups]

    def read(self, group: int, index: int, query: Query) -> tuple[str, bytes | Bad]:
        database = self._databases[group]
        kept, steps = divmod(index, self._groups[group]["stride"])
        with database.cursor() as cursor:
            found = cursor.set_key(self._groups[group]["keys"][kept].encode("latin-1"))
            if not found or next(islice(cursor.iternext(values=False), steps, None), None) is None:
                raise InputError(f"{database.path} changed while in use. Put it back, or start a new run.")
            key, value = cursor.item()
            name = f"{database.path.name}/{bytes(key).decode(errors='replace')}"
            return name, query.too_large if len(value) > query.record_limit else bytes(value)


def _parse_name(path: Path) -> tuple[str, str | None]:
    match = _NAME.fullmatch(path.name)
    return (match[1], match[2]) if match else (path.name, None)


def _scan(path: Path) -> Json:
    database = _Database.at(path)
    stride = database.count // _KEYS_KEPT + 1
    with database.cursor() as cursor:
        kept = islice(cursor.iternext(values=False), 0, None, stride)
        keys = [bytes(key).decode("latin-1") for key in kept]
    sizes = {"count": database.count, "size": database.size}
    return {"class": _parse_name(path)[0], "location": str(path), **sizes, "stride": stride, "keys": keys}


class _Database:
    """LMDB forbids opening a file twice in one process, so those who read it share one of these."""

    _open: ClassVar["WeakValueDictionary[tuple[int, int], _Database]"] = WeakValueDictionary()
    _lock = threading.Lock()

    @classmethod
    def at(cls, path: Path) -> "_Database":
        try:
            status = (path / "data.mdb").stat()
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        with cls._lock:
            identity = status.st_dev, status.st_ino
            database = cls._open[identity] = cls._open.get(identity) or cls(path)
        database.measure(status.st_size)
        return database

    def __init__(self, path: Path) -> None:
        import lmdb

        self.path = path
        with self._translating_errors():
            self._environment = lmdb.open(os.fspath(path), readonly=True, lock=False, readahead=False)

    def measure(self, size: int) -> None:
        stat = self._environment.stat()
        self.count: int = stat["entries"]
        self.size = size
        # The file is mapped, so touching a page that was cut off would kill the process.
        if size < (needed := (self._environment.info()["last_pgno"] + 1) * stat["psize"]):
            raise InputError(f"{self.path} is cut short ({size:,} of {needed:,} bytes); fetch it again")

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        with self._translating_errors(), self._environment.begin(buffers=True) as transaction:
            yield transaction.cursor()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        import lmdb

        try:
            yield
        except lmdb.Error as error:
            raise InputError(f"{self.path} is cut short or damaged ({error}); fetch it again") from None
