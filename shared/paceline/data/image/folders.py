"""Reads the pictures of class folders, or of a folder with a table of labels."""

from collections import defaultdict
from functools import cache
from typing import Any

import orjson

from paceline.base.digest import digest
from paceline.base.values import Json
from paceline.data.formats.base import Query
from paceline.data.image.folder_listing import PictureFile, list_folder
from paceline.data.image.label_tables import extra_cells, group_by_label
from paceline.data.records import Bad
from paceline.storage.files import distinct, open_file


class FolderPictures:
    def __init__(self, groups: list[Json], cache_dir: str | None) -> None:
        @cache
        def find(location: str, metadata: bytes) -> tuple[str, dict[str, list[Any]]]:
            contents = list_folder(location, cache_dir)
            if tables := orjson.loads(metadata):
                return contents.root, group_by_label(contents, tables, cache_dir)
            return contents.root, group_by_folder(contents.pictures)

        self.change: str | None = None

        @cache
        def find_extra(location: str, extra: bytes) -> dict[str, list[Any]]:
            cells = extra_cells(list_folder(location, cache_dir), settings := orjson.loads(extra), cache_dir)
            if digest(repr(cells)) != settings["digest"]:
                self.change = f"the table of {location} is not the one that this run started with"
            return cells

        self.extra = [
            find_extra(each["location"], orjson.dumps(each["extra"])) for each in groups if "extra" in each
        ]
        """For each group, its pictures' `extra_columns`."""
        self._groups: list[tuple[str, list[Any]]] = []
        for group in groups:
            name, (root, found) = group["group"], find(group["location"], orjson.dumps(group.get("metadata")))
            files = found.get(name, [])
            files = without_links(root, files) if group.get("has_repeats") else files
            if digest(files) != group["digest"]:
                where = f"of the class {name!r} in {root}" if "metadata" in group else f"in {root}/{name}"
                counts = f"{group['count']:,} then, {len(files):,} now"
                self.change = f"the pictures {where} are not those that this run started with ({counts})"
            self._groups.append((root, files))

    def paths(self) -> list[str]:
        return [f"{root}/{f.name}" for root, files in self._groups for f in files if type(f) is PictureFile]

    def read(self, group: int, index: int, query: Query) -> tuple[str, bytes | Bad]:
        root, files = self._groups[group]
        name, size, *fault = files[index]
        if fault or size > query.record_limit:
            return name, Bad(*fault) if fault else query.too_large
        with open_file(f"{root}/{name}", query.cache_dir, download=query.download) as stream:
            return name, stream.read(size)


def group_by_folder(pictures: list[PictureFile]) -> dict[str, list[PictureFile]]:
    """By the subfolder that they are under; "" for those under none."""
    groups = defaultdict(list)
    for entry in pictures:
        group, slash, _ = entry.name.partition("/")
        groups[group if slash else ""].append(entry)
    return dict(groups)


def without_links(root: str, entries: list[PictureFile]) -> list[PictureFile]:
    """A picture that symbolic links lead to counts once."""
    named = {f"{root}/{entry.name}": entry for entry in entries}
    return [named[path] for path in distinct(named)]
