"""Finds the files of one source and cuts them into units, from their metadata and first bytes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from paceline.config.data import Source, Split
from paceline.data.formats.base import File, Query
from paceline.data.formats.detect import data_files, detect
from paceline.data.formats.dispatch import FORMATS
from paceline.data.formats.own import names_own_source, survey_own
from paceline.data.formats.sentences import generated_file
from paceline.data.hub_splits import hub_files
from paceline.data.marks import take_mark
from paceline.errors import InputError
from paceline.storage.files import Sizes, distinct, expand
from paceline.storage.hub import is_hub_dataset
from paceline.storage.urls import is_url

F = TypeVar("F")
T = TypeVar("T")

# Many small units shuffle well; each costs a seek or a request, so their size grows with the data.
_UNITS_WANTED = 512
_SMALLEST_UNIT = 4 << 10
_LARGEST_UNIT = 4 << 20
_REQUESTS_AT_ONCE = 16


def survey_files(query: Query, split: Split) -> Iterator[File]:
    """Lazily, so that `max_samples` need not look at files that it leaves out."""
    source = query.source
    if source.preset == "dummy" and not source.locations(split):
        yield generated_file("train" if source.held_out(split) else split)
        return
    if names_own_source(source, split):
        yield from survey_own(query, split)
        return
    sizes = _find_files(source, split, query.cache_dir)
    total = sum(size or 0 for size in sizes.values())
    unit_bytes = min(max(total // _UNITS_WANTED, _SMALLEST_UNIT), _LARGEST_UNIT)
    query = replace(query, download=False)

    def survey(path: str) -> File:
        mark = take_mark(path, sizes[path], total, query.cache_dir)
        file = detect(File(path, sizes[path], "", mark), query)
        return FORMATS[file.format].survey(file, query, unit_bytes)

    paths = list(sizes)[: query.most_hub_files if all(map(is_hub_dataset, sizes)) else None]
    yield from map(survey, paths) if source.max_samples else for_each_file(survey, paths)


def for_each_file(action: Callable[[F], T], files: list[F], path_of: Callable[[F], str] = str) -> list[T]:
    """Several at a time if they are remote."""
    if not any(is_url(path_of(file)) for file in files):
        return list(map(action, files))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(action, files))


def _find_files(source: Source, split: Split, cache_dir: str | None) -> Sizes:
    locations = source.locations(split)
    if not locations:
        if source.preset or source.dataset:
            return hub_files(source, split)
        raise InputError(
            f"there is no {split} data; set `{split}` to its files, or to a fraction to hold out"
        )
    sizes: Sizes = {}
    for location in locations:
        found = expand(location, cache_dir)
        if _is_folder(location, found):
            found = data_files(found, source.file_type)
        if not found:
            raise InputError(f"{location} holds no data files; check the path")
        sizes |= found
    return {path: sizes[path] for path in distinct(sizes)}


def _is_folder(location: str, found: Sizes) -> bool:
    """Whether `location` takes in everything under a folder, rather than choosing files by their names."""
    name = location.rstrip("/").rpartition("/")[2]
    if any(path.startswith(f"{location}/") for path in found) or not name.strip("*"):
        return True
    return not set("*?[") & set(name) and not any(path.endswith(f"/{name}") for path in found)
