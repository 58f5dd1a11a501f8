"""All the pictures of one source, as one file of a listing. A place is a picture's number from 1.

A listing cannot hold a million names. It holds a *group* for each class folder or database instead, with
enough to tell whether it has changed, and whoever reads looks at the folders again.

Pictures lie sorted by class, so runs of them would fill a batch with few classes. For a shuffle, a unit is
therefore a few pictures from all over the set. Balancing puts the smaller classes into several units.
Either way a picture keeps its place, and with it its side of a held-out fraction.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.formats.base import File, Query
from paceline.data.image.folders import FolderPictures
from paceline.data.image.lsun import LsunPictures
from paceline.data.order.shuffle import derive_seed, permutation
from paceline.data.records import Cells
from paceline.data.rows import NumpyArray, offsets_of, ranges
from paceline.storage.urls import is_url

_UNIT_BYTES = 1 << 17
_MOST_PER_UNIT = 8
_SETS_KEPT = 16


@dataclass(frozen=True)
class _OpenSet:
    pictures: FolderPictures | LsunPictures
    firsts: NumpyArray
    """Of each group, the index of its first picture."""
    members: NumpyArray
    cuts: NumpyArray
    """Unit u holds the pictures `members[cuts[u]:cuts[u + 1]]`."""


_opened: OrderedDict[str, _OpenSet] = OrderedDict()


def image_set_file(path: str, format_name: str, groups: list[Json], order: str, split: str) -> File:
    """`order` is "natural", "scattered" or "balanced". Each group has its `label`."""
    count, size = (sum(group[key] for group in groups) for key in ("count", "size"))
    per_unit = min(max(_UNIT_BYTES * count // max(size, 1), 1), _MOST_PER_UNIT)
    layout: Json = {"shelves": groups, "order": order, "per_unit": per_unit, "split": split}
    layout["digest"] = digest(layout)
    _opened.pop(layout["digest"], None)
    members, cuts = _assign_units(layout)
    # The fingerprint leaves out where the groups lie, so that a saved position fits a copy of them.
    contents = [[group.get(key) for key in ("label", "count", "digest", "keys")] for group in groups]
    file = File(path, size, format_name, digest(contents), counts="picture", layout=layout)
    return replace(file, units=len(cuts) - 1, records=len(members))


def image_set_change(file: File, cache_dir: str | None) -> str | None:
    """Look at the groups afresh, and name one that has changed."""
    return _open_groups(file, cache_dir).change


def image_set_paths(file: File, cache_dir: str | None) -> list[str]:
    """The files on this machine that hold its pictures. Each remote one would cost a request."""
    return [path for path in _open_groups(file, cache_dir).paths() if not is_url(path)]


def moved_image_set(file: File, move: Callable[[str], str]) -> File:
    groups = [group | {"location": move(group["location"])} for group in file.layout["shelves"]]
    layout = file.layout | {"shelves": groups, "digest": None}
    return replace(file, layout=layout | {"digest": digest(layout)})


def read_image_set(file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
    """The cells are, whatever the query: the bytes, any `extra_columns`, the label and the name."""
    image_set, groups = _open(file, query), file.layout["shelves"]
    indices = np.sort(image_set.members[image_set.cuts[unit] : image_set.cuts[unit + 1]])
    indices = indices[indices + 1 >= start]
    within = image_set.firsts.searchsorted(indices, "right") - 1
    rows = []
    for group, index in zip(within.tolist(), (indices - image_set.firsts[within]).tolist(), strict=True):
        name, data = image_set.pictures.read(group, index, query)
        extra: list[Any] = [None] * len(query.config.extra_columns or ())
        if extra and isinstance(image_set.pictures, FolderPictures):
            extra = image_set.pictures.extra[group].get(name, extra)
        rows.append((data, *extra, groups[group]["label"], name))
    if rows:
        yield Cells(indices + 1, list(map(list, zip(*rows, strict=True))))


def _open(file: File, query: Query) -> _OpenSet:
    layout, groups = file.layout, file.layout["shelves"]
    if (image_set := _opened.get(layout["digest"])) is None:
        pictures = _open_groups(file, query.cache_dir)
        if pictures.change:
            raise InputError(f"{pictures.change}. Put it back, or start a new run.")
        firsts = offsets_of(np.array([group["count"] for group in groups]))
        image_set = _opened[layout["digest"]] = _OpenSet(pictures, firsts, *_assign_units(layout))
        if len(_opened) > _SETS_KEPT:
            _opened.popitem(last=False)
    return image_set


def _open_groups(file: File, cache_dir: str | None) -> FolderPictures | LsunPictures:
    groups = file.layout["shelves"]
    return LsunPictures(groups) if file.format == "lsun" else FolderPictures(groups, cache_dir)


def _assign_units(layout: Json) -> tuple[NumpyArray, NumpyArray]:
    """The pictures of all units end to end, and where each unit starts."""
    groups, per_unit = layout["shelves"], layout["per_unit"]
    labels = np.repeat([group["label"] for group in groups], [group["count"] for group in groups])
    members = np.arange(len(labels))
    if layout["order"] != "natural":
        members = permutation(derive_seed("album"), len(labels))
    rounds = np.array([len(members)])
    if layout["order"] == "balanced":
        members, rounds = _balance(members, labels[members])
    units = -(-rounds // per_unit)
    starts = np.repeat(offsets_of(rounds)[:-1], units) + per_unit * ranges(np.zeros_like(units), units)
    return members, np.append(starts, len(members))


def _balance(members: NumpyArray, labels: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """Repeat each class up to the size of the largest, in rounds that hold no picture twice."""
    sizes = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty_like(members)
    rank[by_class] = ranges(np.zeros_like(sizes), sizes)
    repeats = -((rank - sizes.max()) // sizes[labels])
    round_of = ranges(np.zeros_like(repeats), repeats)
    return np.repeat(members, repeats)[np.argsort(round_of, kind="stable")], np.bincount(round_of)
