"""A folder into which files keep arriving. They are read in the order of their names."""

import sys
import time
import zlib
from bisect import bisect_left, bisect_right
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from paceline.base.errors import InputError, JobError
from paceline.data.base_kind import Kind
from paceline.data.formats.base import RULES, File, Query
from paceline.data.formats.detect import format_by_name
from paceline.data.listing.file_scan import scan_files
from paceline.data.records import Block
from paceline.data.stream.base import WAY_ON, Polled
from paceline.data.unit_reader import UnitReader, read_unit
from paceline.storage.files import expand
from paceline.storage.urls import is_url

_SETTLE_SECONDS = 0.5
"""How long a file must keep its size before it is read."""
_NAMES_KEPT = 256
_HOW_TO_ADD = "Write each file under a name that ends in .tmp, and then rename it to one that sorts last."


class FolderPosition(TypedDict):
    """A place in a file. The last three keys let a resumed run notice a file that came late."""

    name: str
    size: int | None
    unit: int | None
    """None after the file's end."""
    place: int
    recent: str
    """Checksums of the names before this one, from `since` on."""
    since: str
    older: int
    """How many names come before `since`."""


class GrowingFolder:
    poll_seconds = 0.25

    def __init__(self, kind: Kind, query: Query) -> None:
        self._kind, self._query, self._root = kind, query, str(query.source.path).rstrip("/")
        self._seen: dict[str, tuple[int | None, float]] = {}
        """By name, a file's size, and since when it has had that."""
        self._names: list[str] = []
        self._known: set[str] = set()
        """The names as of the last check."""
        self._file: File | None = None
        self._reader: tuple[FolderPosition, UnitReader] | None = None

    def start(self) -> FolderPosition:
        if not (is_url(self._root) or Path(self._root).is_dir()):
            raise InputError(f"data.follow: there is no folder {self._root}")
        return {"name": "", "size": 0, "unit": None, "place": 0, "recent": "", "since": "", "older": 0}

    def poll(self, position: FolderPosition, most: int) -> Polled | None:
        at: FolderPosition | None = position
        while at := at if at and at["unit"] is not None else self._next_file(at or position):
            unit = at["unit"] or 0
            file, reader = self._open(at, unit)
            blocks = reader.take(most, sys.maxsize)
            if reader.place is None:
                at = at | {"unit": unit + 1 if unit + 1 < file.units else None, "place": 0}
                self.close()
            else:
                self._reader = (at := at | {"place": reader.place}), reader
            if blocks:
                arrived = None if is_url(file.path) else Path(file.path).stat().st_mtime
                return Polled(file, block := Block.join(blocks), len(block), at, arrived)
        return None

    def close(self) -> None:
        if self._reader:
            self._reader[1].close()
        self._reader = None

    def _next_file(self, position: FolderPosition) -> FolderPosition | None:
        name = position["name"]
        if not self._is_settled(bisect_right(self._names, name)):
            self._list()
            self._check(position)
        if not self._is_settled(index := bisect_right(self._names, name)):
            return None
        name, older = self._names[index], max(index - _NAMES_KEPT, 0)
        return {
            "name": name,
            "size": self._seen[name][0],
            "unit": 0,
            "place": 0,
            "recent": " ".join(map(_checksum, self._names[older:index])),
            "since": self._names[older] if older else "",
            "older": older,
        }

    def _is_settled(self, index: int) -> bool:
        return (
            index < len(self._names)
            and self._listed_at - self._seen[self._names[index]][1] >= _SETTLE_SECONDS
        )

    def _list(self) -> None:
        sizes, seen, self._listed_at = {}, self._seen, time.monotonic()
        with suppress(InputError):  # It is empty.
            sizes = {
                path.removeprefix(self._root).lstrip("/"): size
                for path, size in expand(self._root, None).items()
            }
        self._seen = {
            name: seen[name] if name in seen and seen[name][0] == size else (size, self._listed_at)
            for name, size in sizes.items()
            if self._is_data(name)
        }
        self._names = sorted(self._seen)

    def _is_data(self, name: str) -> bool:
        is_unfinished = name.endswith((".tmp", ".part")) or any(part[0] in "._" for part in name.split("/"))
        return not is_unfinished and bool(self._query.source.file_type or format_by_name(name))

    def _check(self, position: FolderPosition) -> None:
        name = position["name"]
        earlier = self._names[: bisect_left(self._names, name)]
        older, recent = bisect_left(earlier, position["since"]), {*position["recent"].split()}
        unlisted = sum(_checksum(each) not in recent for each in earlier[older:])
        unlisted += max(older - position["older"], 0)
        if late := max(unlisted, len({*earlier} - self._known) if self._known else 0):
            raise JobError(
                f"{late} files in {self._root} sort before {name}, and came after it. {_HOW_TO_ADD}"
            )
        self._known = {*self._names}
        if name in self._seen and self._seen[name][0] != position["size"]:
            raise JobError(f"{self._root}/{name} has changed since the run began to read it. {_HOW_TO_ADD}")

    def _open(self, position: FolderPosition, unit: int) -> tuple[File, UnitReader]:
        path = f"{self._root}/{position['name']}"
        query = replace(self._query, source=self._query.source.model_copy(update={"path": [path]}))
        if not (self._file and self._file.path == path):
            self._list()
            self._check(position)
            if position["name"] not in self._seen:
                raise JobError(f"{path} is gone, with records that the run has yet to read. {WAY_ON}")
            file = next(scan_files(query, "train"))
            self._file = replace(
                file, rules=RULES, layout=file.layout | {"classes": query.config.classes or []}
            )
        if not (self._reader and self._reader[0] == position):
            self.close()
            blocks = read_unit(self._kind, query, "train", self._file, 0, unit, position["place"])
            self._reader = position, UnitReader(blocks)
        return self._file, self._reader[1]


def _checksum(name: str) -> str:
    return f"{zlib.crc32(name.encode()):x}"
