"""Lists the pictures under a folder, on a disk, in an archive or at a URL, and the tables among them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paceline.base.errors import InputError
from paceline.data.image.columns import is_picture
from paceline.storage.files import expand, is_loop, natural_order
from paceline.storage.urls import WITHIN, is_url

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", "metadata.parquet", "metadata.json", "labels.json")


class PictureFile(NamedTuple):
    name: str
    """Its path from the root."""
    size: int


class FolderContents(NamedTuple):
    root: str
    pictures: list[PictureFile]
    tables: list[str]
    others: list[str]
    """The names of all files that are no pictures."""


def list_folder(location: str, cache_dir: str | None) -> FolderContents:
    """The location of a table stands for the folder that it lies in."""
    if is_table(location):
        folder, _, name = location.rpartition("/")
        return list_folder(f"{folder}/", cache_dir)._replace(tables=[name])
    root = location.rstrip("/")
    if not is_url(location) and Path(location).is_dir():
        entries = sorted(_walk(root, ""), key=lambda entry: natural_order(entry.name))
    else:
        sizes = expand(location, cache_dir)
        root = _root_of(root, next(iter(sizes)))
        entries = [PictureFile(path[len(root) + 1 :], size or 0) for path, size in sizes.items()]
    pictures = [entry for entry in entries if is_picture(entry.name)]
    others = [entry.name for entry in entries if not is_picture(entry.name)]
    tables = [name for name in others if name.lower().endswith(TABLE_SUFFIXES)]
    return FolderContents(root, pictures, tables, others)


def is_table(location: str) -> bool:
    """For a location that is named. Among pictures, a .txt or .json file is seldom a table."""
    return location.lower().endswith((*TABLE_SUFFIXES, ".txt", ".json"))


def _root_of(location: str, match: str) -> str:
    """The deepest folder of `location` that `match` lies under, so the part before any pattern."""
    if WITHIN in match:
        archive, _, member = match.rpartition(WITHIN)
        return archive + "::" + _root_of(location.rpartition("::")[2], f"/{member}")
    if is_url(location):  # A file system respells URLs, so go by the number of folders.
        literal = re.split(r"[^/]*[*?\[]", location.partition("://")[2])[0]
        folders = re.match(rf".*?://(/*[^/]+(?=/)){{0,{len(re.findall('[^/]+', literal))}}}", match)
        return folders[0] if folders else location
    while location and not match.startswith(f"{location}/"):
        location = location.rpartition("/")[0]
    return location


def _walk(root: str, below: str) -> Iterator[PictureFile]:
    try:
        with os.scandir(f"{root}/{below}") as found:
            children = [child for child in found if not child.name.startswith((".", "__MACOSX"))]
        for child in children:
            if child.is_dir():
                yield from () if is_loop(Path(child)) else _walk(root, f"{below}{child.name}/")
            else:
                yield PictureFile(below + child.name, child.stat().st_size if is_picture(child.name) else 0)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
