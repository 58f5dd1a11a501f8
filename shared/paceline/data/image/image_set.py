"""An album: all the pictures of one source, as one file of a listing. A place is a picture's number from 1.

A listing cannot hold a million names. It holds a *shelf* for each class folder or database instead, with
enough to tell whether it has changed, and whoever reads looks at the folders again.

Pictures lie sorted by class, so runs of them would fill a batch with few classes. For a shuffle, a unit is
therefore a few pictures from all over the album. Balancing deals the smaller classes into several units.
Either way a picture keeps its place, and with it its side of a held-out fraction.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.formats.base import File, Query
from paceline.data.image.folders import FolderAlbum
from paceline.data.image.lsun import LsunAlbum
from paceline.data.order.shuffle import derive_seed, permutation
from paceline.data.records import Cells
from paceline.data.rows import offsets_of, ranges
from paceline.storage.urls import is_url

_UNIT_BYTES = 1 << 17
_MOST_PER_UNIT = 8
_ALBUMS_KEPT = 16


@dataclass(frozen=True)
class _Opened:
    pictures: FolderAlbum | LsunAlbum
    firsts: NDArray[np.int64]
    """Of each shelf, the index of its first picture."""
    members: NDArray[np.int64]
    cuts: NDArray[np.int64]
    """Unit u holds the pictures `members[cuts[u]:cuts[u + 1]]`."""


_opened: OrderedDict[str, _Opened] = OrderedDict()


def album_file(path: str, format_name: str, shelves: list[Json], order: str, split: str) -> File:
    """`order` is "natural", "scattered" or "balanced". Each shelf has its `label`."""
    count, size = (sum(shelf[key] for shelf in shelves) for key in ("count", "size"))
    per_unit = min(max(_UNIT_BYTES * count // max(size, 1), 1), _MOST_PER_UNIT)
    layout: Json = {"shelves": shelves, "order": order, "per_unit": per_unit, "split": split}
    layout["digest"] = digest(layout)
    _opened.pop(layout["digest"], None)
    members, cuts = _deal(layout)
    # The mark leaves out where the shelves lie, so that a saved position fits a copy of them.
    mark = digest([[shelf.get(key) for key in ("label", "count", "digest", "keys")] for shelf in shelves])
    units, records = len(cuts) - 1, len(members)
    return File(path, size, format_name, mark, counts="picture", units=units, layout=layout, records=records)


def album_change(file: File, cache_dir: str | None) -> str | None:
    """Look at the shelves afresh, and name one that has changed."""
    return _open_shelves(file, cache_dir).change


def album_paths(file: File, cache_dir: str | None) -> list[str]:
    """The files on this machine that hold its pictures. Each remote one would cost a request."""
    return [path for path in _open_shelves(file, cache_dir).paths() if not is_url(path)]


def moved_album(file: File, move: Callable[[str], str]) -> File:
    shelves = [shelf | {"location": move(shelf["location"])} for shelf in file.layout["shelves"]]
    layout = file.layout | {"shelves": shelves, "digest": None}
    return replace(file, layout=layout | {"digest": digest(layout)})


def read_image_set(file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
    """The cells are, whatever the query: the bytes, the label and the name."""
    album, shelves = _open(file, query), file.layout["shelves"]
    indices = np.sort(album.members[album.cuts[unit] : album.cuts[unit + 1]])
    indices = indices[indices + 1 >= start]
    within = album.firsts.searchsorted(indices, "right") - 1
    rows = []
    for shelf, index in zip(within.tolist(), (indices - album.firsts[within]).tolist(), strict=True):
        name, data = album.pictures.read(shelf, index, query)
        rows.append((data, shelves[shelf]["label"], name))
    if rows:
        yield Cells(indices + 1, list(map(list, zip(*rows, strict=True))))


def _open(file: File, query: Query) -> _Opened:
    layout, shelves = file.layout, file.layout["shelves"]
    if (album := _opened.get(layout["digest"])) is None:
        pictures = _open_shelves(file, query.cache_dir)
        if pictures.change:
            raise InputError(f"{pictures.change}. Put it back, or start a new run.")
        firsts = offsets_of(np.array([shelf["count"] for shelf in shelves]))
        album = _opened[layout["digest"]] = _Opened(pictures, firsts, *_deal(layout))
        if len(_opened) > _ALBUMS_KEPT:
            _opened.popitem(last=False)
    return album


def _open_shelves(file: File, cache_dir: str | None) -> FolderAlbum | LsunAlbum:
    shelves = file.layout["shelves"]
    return LsunAlbum(shelves) if file.format == "lsun" else FolderAlbum(shelves, cache_dir)


def _deal(layout: Json) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The pictures of all units end to end, and where each unit starts."""
    shelves, per_unit = layout["shelves"], layout["per_unit"]
    labels = np.repeat([shelf["label"] for shelf in shelves], [shelf["count"] for shelf in shelves])
    members = np.arange(len(labels))
    if layout["order"] != "natural":
        members = permutation(derive_seed("album"), len(labels))
    rounds = np.array([len(members)])
    if layout["order"] == "balanced":
        members, rounds = _balance(members, labels[members])
    units = -(-rounds // per_unit)
    starts = np.repeat(offsets_of(rounds)[:-1], units) + per_unit * ranges(np.zeros_like(units), units)
    return members, np.append(starts, len(members))


def _balance(
    members: NDArray[np.int64], labels: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Repeat each class up to the size of the largest, in rounds that hold no picture twice."""
    sizes = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty_like(members)
    rank[by_class] = ranges(np.zeros_like(sizes), sizes)
    repeats = -((rank - sizes.max()) // sizes[labels])
    round_of = ranges(np.zeros_like(repeats), repeats)
    return np.repeat(members, repeats)[np.argsort(round_of, kind="stable")], np.bincount(round_of)
