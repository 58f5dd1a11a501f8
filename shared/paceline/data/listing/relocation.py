"""Points a pinned listing to where its files have been moved. `check_unchanged` says if they are the same."""

import re
from dataclasses import replace
from typing import NamedTuple, Self

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.config.locations import file_of
from paceline.data.formats.base import File, files_of
from paceline.data.image.image_set import moved_image_set
from paceline.data.listing.list_files import source_name
from paceline.storage.urls import WITHIN


class _PathMove(NamedTuple):
    root: str
    """What the paths of a location's files start with."""
    old: str
    new: str
    """The parts of the location that differ. What follows them has stayed."""

    @classmethod
    def between(cls, old: str, new: str) -> Self:
        before, after = old.split("/"), new.split("/")
        while len(before) > 1 and len(after) > 1 and before[-1] == after[-1]:
            del before[-1], after[-1]
        return cls(re.split(r"[*?\[{]", file_of(old))[0], "/".join(before), "/".join(after))

    def covers(self, path: str) -> bool:
        return f"{path}/".startswith((f"{self.old}/", self.old + WITHIN))


def relocate(listing: Json, before: DataConfig, after: DataConfig) -> Json | None:
    """For settings that differ only in locations. None if those choose other files, as another glob does."""
    split, sources = listing["split"], []
    for source in listing["sources"]:
        old, new = (config.sources(split)[source["entry"]] for config in (before, after))
        pairs = zip(old.locations(split), new.locations(split), strict=True)
        moves, files = [_PathMove.between(*pair) for pair in pairs], files_of(source)
        if changed := [move for move in moves if move.old != move.new]:
            groups = [group for file in files for group in file.layout.get("shelves", ())]
            places = [group["location"] for group in groups] or [file.path for file in files]
            if not all(any(map(move.covers, places)) for move in changed):
                return None
            # A mix's shares are counted by name, so there the names stay.
            name = source["name"] if after.mix else source_name(new, split)
            source = source | {"name": name, "files": [_moved(file, moves).to_json() for file in files]}
        sources.append(source)
    pin = listing["pin"] and listing["pin"] | {"tokenizer": after.tokenizer}
    return listing | {"sources": sources, "pin": pin, "cache_dir": after.cache_dir}


def _moved(file: File, moves: list[_PathMove]) -> File:
    def move(path: str) -> str:
        fitting = [each for each in moves if each.covers(path)]
        best = max(fitting, key=lambda each: path.startswith(each.root) * len(each.root), default=None)
        return best.new + path.removeprefix(best.old) if best else path

    if file.counts == "picture":
        file = moved_image_set(file, move)
    paths = {key: move(file.layout[key]) for key in ("spec", "part") if key in file.layout}
    return replace(file, path=move(file.path), layout=file.layout | paths)
