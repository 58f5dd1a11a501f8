"""Class folders: a subfolder for each class, searched to any depth, on a disk or at a URL."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paceline.config.data import Json
from paceline.data.formats.base import Query
from paceline.data.records import Bad
from paceline.digest import digest
from paceline.errors import InputError
from paceline.storage.files import distinct, expand, is_loop, natural_order, open_file
from paceline.storage.urls import is_url

log = logging.getLogger(__name__)

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # Phones save these. They cannot be read, but must not be left out unseen.
)
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Entry(NamedTuple):
    name: str
    """Its path from the root."""
    size: int


def survey_folders(location: str, cache_dir: str | None) -> list[Json]:
    """A shelf for each subfolder that holds pictures. A folder with no such subfolders is one class."""
    root, reached = _find_pictures(location, cache_dir)
    groups = _without_repeats(root, reached)
    if not groups:
        raise InputError(f"{location} holds no pictures ({', '.join(_SUFFIXES)}); check the path")
    if len(groups) > 1 and (loose := groups.pop("", None)):
        log.warning(
            "leaving out %d pictures in no class folder, such as %r", len(loose), f"{root}/{loose[0].name}"
        )
    if len(groups) > 1 and {name.lower() for name in groups} <= _SPLIT_NAMES:
        raise InputError(
            f"the folders of {root} are splits ({', '.join(sorted(groups))}), not classes; "
            "set path to the one for training, and validation to another"
        )
    return [
        {
            "class": group or root.rpartition("/")[2],
            "location": location,
            "group": group,
            "count": len(entries),
            "size": sum(entry.size for entry in entries),
            "digest": digest(entries),
            "has_repeats": len(entries) < len(reached[group]),
        }
        for group, entries in sorted(groups.items())
    ]


class FolderAlbum:
    def __init__(self, shelves: list[Json], cache_dir: str | None) -> None:
        found = {place: _find_pictures(place, cache_dir) for place in {s["location"] for s in shelves}}
        self.change: str | None = None
        self._shelves: list[tuple[str, list[Entry]]] = []
        for shelf in shelves:
            root, groups = found[shelf["location"]]
            entries = groups.get(shelf["group"], [])
            entries = _distinct(root, entries) if shelf.get("has_repeats") else entries
            if digest(entries) != shelf["digest"]:
                self.change = (
                    f"the pictures in {root}/{shelf['group']} are not those that this run started with "
                    f"({shelf['count']:,} then, {len(entries):,} now)"
                )
            self._shelves.append((root, entries))

    def paths(self) -> list[str]:
        return [f"{root}/{entry.name}" for root, entries in self._shelves for entry in entries]

    def read(self, shelf: int, index: int, query: Query) -> tuple[str, bytes | Bad]:
        root, entries = self._shelves[shelf]
        name, size = entries[index]
        if size > query.record_limit:
            return name, query.too_large
        with open_file(f"{root}/{name}", query.cache_dir, download=query.download) as stream:
            return name, stream.read(size)


def _find_pictures(location: str, cache_dir: str | None) -> tuple[str, dict[str, list[Entry]]]:
    """The root, and its pictures by the subfolder that they are under; "" for those under none."""
    root = location.rstrip("/")
    if not is_url(location) and Path(location).is_dir():
        entries = sorted(_walk(root, ""), key=lambda entry: natural_order(entry.name))
    else:
        sizes = expand(location, cache_dir)
        root = _root_of(root, next(iter(sizes)))
        pictures = (path for path in sizes if path.lower().endswith(_SUFFIXES))
        entries = [Entry(path[len(root) + 1 :], sizes[path] or 0) for path in pictures]
    groups = defaultdict(list)
    for entry in entries:
        group, slash, _ = entry.name.partition("/")
        groups[group if slash else ""].append(entry)
    return root, dict(groups)


def _without_repeats(root: str, groups: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
    """A picture that symbolic links lead to counts once, and can have only one class."""
    groups = {group: _distinct(root, entries) for group, entries in groups.items()}
    labelled = [entry for group in filter(None, groups) for entry in groups[group]]
    if len(kept := _distinct(root, labelled)) < len(labelled):
        repeat = f"{root}/{min(set(labelled) - set(kept)).name}"
        raise InputError(f"{repeat} is a link to a picture that another class holds too; remove it from one")
    return groups


def _distinct(root: str, entries: list[Entry]) -> list[Entry]:
    named = {f"{root}/{entry.name}": entry for entry in entries}
    return [named[path] for path in distinct(named)]


def _root_of(location: str, match: str) -> str:
    """The deepest folder of `location` that `match` lies under, so the part before any pattern."""
    if is_url(location):  # A file system respells URLs, so go by the number of folders.
        literal = re.split(r"[^/]*[*?\[]", location.partition("://")[2])[0]
        folders = re.match(rf".*?://(/*[^/]+(?=/)){{0,{len(re.findall('[^/]+', literal))}}}", match)
        return folders[0] if folders else location
    while location and not match.startswith(f"{location}/"):
        location = location.rpartition("/")[0]
    return location


def _walk(root: str, below: str) -> Iterator[Entry]:
    try:
        with os.scandir(f"{root}/{below}") as found:
            children = [child for child in found if not child.name.startswith((".", "__MACOSX"))]
        for child in children:
            if child.is_dir():
                yield from () if is_loop(Path(child)) else _walk(root, f"{below}{child.name}/")
            elif child.name.lower().endswith(_SUFFIXES):
                yield Entry(below + child.name, child.stat().st_size)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
