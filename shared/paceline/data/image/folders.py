"""Reads the pictures of class folders, or of a folder with a table of labels."""

from collections import defaultdict
from functools import cache
from typing import Any

import orjson

from paceline.base.digest import digest
from paceline.base.values import Json
from paceline.data.formats.base import Query
from paceline.data.image.folder_listing import Entry, list_folder
from paceline.data.image.label_tables import group_by_label
from paceline.data.records import Bad
from paceline.storage.files import distinct, open_file


class FolderAlbum:
    def __init__(self, shelves: list[Json], cache_dir: str | None) -> None:
        @cache
        def find(location: str, metadata: bytes) -> tuple[str, dict[str, list[Any]]]:
            contents = list_folder(location, cache_dir)
            if tables := orjson.loads(metadata):
                return contents.root, group_by_label(contents, tables, cache_dir)
            return contents.root, group_by_folder(contents.pictures)

        self.change: str | None = None
        self._shelves: list[tuple[str, list[Any]]] = []
        for shelf in shelves:
            root, groups = find(shelf["location"], orjson.dumps(shelf.get("metadata")))
            entries = groups.get(shelf["group"], [])
            entries = without_links(root, entries) if shelf.get("has_repeats") else entries
            if digest(entries) != shelf["digest"]:
                where = (
                    f"of the class {shelf['group']!r} in {root}"
                    if "metadata" in shelf
                    else f"in {root}/{shelf['group']}"
                )
                self.change = (
                    f"the pictures {where} are not those that this run started with "
                    f"({shelf['count']:,} then, {len(entries):,} now)"
                )
            self._shelves.append((root, entries))

    def paths(self) -> list[str]:
        return [
            f"{root}/{each.name}"
            for root, entries in self._shelves
            for each in entries
            if isinstance(each, Entry)
        ]

    def read(self, shelf: int, index: int, query: Query) -> tuple[str, bytes | Bad]:
        root, entries = self._shelves[shelf]
        name, size, *fault = entries[index]
        if fault or size > query.record_limit:
            return name, Bad(*fault) if fault else query.too_large
        with open_file(f"{root}/{name}", query.cache_dir, download=query.download) as stream:
            return name, stream.read(size)


def group_by_folder(pictures: list[Entry]) -> dict[str, list[Entry]]:
    """By the subfolder that they are under; "" for those under none."""
    groups = defaultdict(list)
    for entry in pictures:
        group, slash, _ = entry.name.partition("/")
        groups[group if slash else ""].append(entry)
    return dict(groups)


def without_links(root: str, entries: list[Entry]) -> list[Entry]:
    """A picture that symbolic links lead to counts once."""
    named = {f"{root}/{entry.name}": entry for entry in entries}
    return [named[path] for path in distinct(named)]
