"""Finds the files of a source's split. Files that are held out are never among those for training."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

import orjson

from paceline.base.errors import InputError
from paceline.config.data import DataConfig, Split
from paceline.config.data_source import HELD_OUT
from paceline.data.formats.base import Query
from paceline.data.formats.detect import format_by_name, named_format, suffix_of
from paceline.data.formats.dispatch import FILE_TYPES
from paceline.data.formats.user_source import names_user_source
from paceline.data.splits.hub import hub_files
from paceline.data.splits.names import hinted_split, plain_splits
from paceline.storage.files import Sizes, distinct, expand, open_file, real_paths
from paceline.storage.urls import WITHIN, is_url

log = logging.getLogger(__name__)

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.\w+)?$|_success$|_(common_)?metadata$|\.|~\$"
    r"|dataset_(infos?|dict)\.json$|cache-\w+\.arrow$",
    re.IGNORECASE,
)
_BESIDE_IDS = re.compile(r"(log|meta|metadata|config|stats|info|index|manifest|vocab|merges|tokenizer)[._]")
"""What a program that tokenizes leaves beside its files of ids."""
_FORMATS_BY_RANK = ({"text", "json", "csv", "tsv", "parquet", "libsvm"}, {"arrow", "xlsx", "ids"})
"""One of the second that is named like one of the first is likely made from it."""
_PICTURE_FORMATS = {"parquet", "arrow", "webdataset"}
_PATTERN = re.compile(r"[*?\[{]")

_LOCAL_SCHEME = re.compile("^(file|local)://")


def find_files(query: Query, split: Split) -> Sizes:
    source = query.source
    stored: Split = source.stored_split(split)
    if not (locations := source.locations(split)):
        if source.preset or source.dataset:
            return hub_files(source, split)
        raise no_data(split)

    sizes: Sizes = {}
    for location in locations:
        found = _data_files(query, location, stored)
        if not found:
            raise InputError(f"{location} holds no data files; check the path")
        sizes |= found
    if stored == "train" and not (sizes := _without(sizes, _held_out_files(query, locations))):
        raise InputError(
            f"all of {', '.join(locations)} is held out for validation or test, which leaves nothing to "
            "train on. Name other files there, or hold out a fraction, as in validation = 0.05."
        )
    return {path: sizes[path] for path in distinct(sizes)}


def held_out_locations(config: DataConfig) -> list[tuple[Split, str]]:
    """Those that any entry names for validation or test."""
    return [
        (split, location)
        for split in HELD_OUT
        for source in config.sources(split)
        if not (source.held_out(split) or names_user_source(source, split))
        for location in source.locations(split)
    ]


def may_overlap(one: str, other: str) -> bool:
    """Listing a URL costs requests. On a disk, links can lead anywhere."""
    roots = sorted(_PATTERN.split(_LOCAL_SCHEME.sub("", location))[0] for location in (one, other))
    return roots[1].startswith(roots[0]) or not any(map(is_url, roots))


def resolved(paths: Iterable[str]) -> list[str]:
    """One name for each file, whether it is reached through a link or as file://."""
    return list(real_paths(_LOCAL_SCHEME.sub("", path) for path in paths))


def no_data(split: Split) -> InputError:
    return InputError(f"there is no {split} data; set `{split}` to its files, or to a fraction to hold out")


def _data_files(query: Query, location: str, split: Split) -> Sizes:
    found = _expand(location, query.cache_dir)
    is_folder = _is_folder(location, found)
    if not is_folder and (len(found) == 1 or not _PATTERN.search(location)):
        return found
    if is_folder:
        found = _without_descriptions(_unzipped(found, query), query)
    if split == "train":
        found = _without(found, _held_out_files(query, [location])) or found
    known = {path: found[path] for path in found if not is_folder or _is_known(path, query)}
    known = known or found
    is_by_column = query.source.has_split_column and all(
        f"/{query.source.split_column}=" in path for path in known
    )
    if not is_by_column and len(
        chosen := _of_split(known, location, split, query, is_folder=is_folder)
    ) < len(known):
        found = chosen
    return _of_usual_types(found, query, location) if is_folder else found


def _expand(location: str, cache_dir: str | None) -> Sizes:
    """A zip file that is named stands for its members."""
    return expand(location + WITHIN if suffix_of(location) == "zip" else location, cache_dir)


def _unzipped(found: Sizes, query: Query) -> Sizes:
    """A zip file in a folder stands for its members, unless it looks like a download that was unpacked."""
    has_data = any(_is_known(path, query) for path in found if not _is_description(path))
    members: Sizes = {}
    for path, size in found.items():
        is_zip = path.lower().endswith(".zip") and WITHIN not in path and not _is_description(path)
        if is_zip and path[:-4] not in found and (format_by_name(path[:-4]) or not has_data):
            members |= _expand(path, query.cache_dir)
        else:
            members[path] = size
    return members


def _held_out_files(query: Query, training: list[str]) -> set[str]:
    paths: list[str] = []
    for split, location in held_out_locations(query.config):
        if any(may_overlap(location, each) for each in training):
            with suppress(*() if is_url(location) else [InputError]):  # Its own split says what is wrong.
                paths += _data_files(query, location, split)
    return set(resolved(paths))


def _without(sizes: Sizes, real: set[str]) -> Sizes:
    return {path: sizes[path] for path, each in zip(sizes, resolved(sizes), strict=True) if each not in real}


def _of_split(files: Sizes, location: str, split: Split, query: Query, *, is_folder: bool) -> Sizes:
    """Where the names below `location` say that it holds several splits."""
    folders = _PATTERN.split(f"{location.rstrip('/')}/")[0].partition("://")[2 if is_url(location) else 0]
    depth = len(PurePosixPath(folders.rpartition("/")[0]).parts)
    below = {path: "/".join(PurePosixPath(path.rpartition("://")[2]).parts[depth:]) for path in files}
    named = plain_splits(list(below.values()))
    splits = {path: named.get(name) for path, name in below.items()}
    if split != "train":
        chosen = [path for path in files if splits[path] == split]
        chosen = chosen or [path for path in files if splits[path] != "train"]
        return {path: files[path] for path in chosen or files}

    listed = query.source.locations(split)
    _check_not_hinted(location, {path: below[path] for path in files if not (splits[path] or path in listed)})
    held_out = [path for path in files if splits[path] in HELD_OUT]
    if not held_out or (len(held_out) == len(files) and not is_folder):
        return files
    if len(held_out) == len(files):
        raise InputError(f"all files of {location} are named as held out; to train on them, name them")
    if "train" in splits.values() and (others := [path for path in files if not splits[path]]):
        raise InputError(
            f"{location} holds files that are named as splits, such as {below[held_out[0]]}, and others that "
            f"are not, such as {below[others[0]]}. Name the files for training in `path`."
        )
    log.warning("not training on %d files that are named as held out, such as %r", len(held_out), held_out[0])
    return {path: files[path] for path in files if splits[path] in ("train", None)}


def _check_not_hinted(location: str, names: dict[str, str]) -> None:
    """data_test.jsonl beside data.jsonl may be held out. Among many documents, such a word is a topic."""
    hinted = {path for path, name in names.items() if " " not in name and hinted_split(name) in HELD_OUT}
    others = {re.sub(r"\d+", "", name) for path, name in names.items() if path not in hinted}
    for path in sorted(hinted) if others else ():
        if len(others) <= 3 or format_by_name(path) not in (None, "text"):
            raise InputError(
                f"{names[path]} in {location} may be held out, by its name. If so, name it in `test` or "
                "`validation`; to train on it, list it in `path` too."
            )


def _is_description(path: str) -> bool:
    return bool(_NOT_DATA.match(path.rpartition("/")[2]))


def _without_descriptions(found: Sizes, query: Query) -> Sizes:
    has_ids = not query.source.file_type and any(_is_among(path, {"ids"}) for path in found)
    left_over = _left_by_datasets(found, query.cache_dir)
    left_over |= {path for path in found if has_ids and _BESIDE_IDS.match(path.rpartition("/")[2])}
    return {path: size for path, size in found.items() if not (_is_description(path) or path in left_over)}


def _left_by_datasets(found: Sizes, cache_dir: str | None) -> set[str]:
    """`save_to_disk` lists its files and splits, and does not delete those of an earlier save."""
    left_over = set()
    for path in found:
        folder, _, name = path.rpartition("/")
        if name == "dataset_dict.json" or (name == "state.json" and f"{folder}/dataset_info.json" in found):
            try:
                with open_file(path, cache_dir, download=False) as stream:
                    state = orjson.loads(stream.read())
                saved = state.get("splits") or [each["filename"] for each in state.get("_data_files", ())]
            except (ValueError, LookupError, TypeError, AttributeError):
                raise InputError(f"{path} is damaged; save the dataset again") from None
            inside = (each for each in found if each.startswith(f"{folder}/"))
            below = {each: each[len(folder) + 1 :].partition("/")[0] for each in inside}
            if absent := set(saved) - set(below.values()):
                raise InputError(f"{path} lists {min(absent)}, which is missing; fetch it again")
            left_over |= {each for each, top in below.items() if top not in saved}
    return left_over


def _is_known(path: str, query: Query) -> bool:
    return any(_is_among(path, formats) for formats in _wanted_formats(query))


def _is_among(path: str, formats: set[str]) -> bool:
    suffix = suffix_of(path)
    return FILE_TYPES.get(suffix) in formats or ("ids" not in formats and not suffix.isalpha())


def _wanted_formats(query: Query) -> tuple[set[str], ...]:
    if query.source.file_type:
        return ({named_format(query.source.file_type)},)
    return (_PICTURE_FORMATS,) if query.config.kind == "image" else _FORMATS_BY_RANK


def _of_usual_types(files: Sizes, query: Query, location: str) -> Sizes:
    """Less the files that are named as something else, unless all are."""
    for formats in _wanted_formats(query):
        if chosen := {path: files[path] for path in files if _is_among(path, formats)}:
            others, stems = [path for path in files if path not in chosen], set(map(_stem, chosen))
            if rivals := [each for each in others if _is_known(each, query) and _stem(each) not in stems]:
                raise InputError(
                    f"{location} holds data of several types, such as {min(chosen)} and {rivals[0]}. "
                    "Choose one in `file_type`, or name the files with a glob."
                )
            if others:
                log.warning("leaving out %d files of other types, such as %r", len(others), others[0])
            return chosen
    return files


def _stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0]


def _is_folder(location: str, found: Sizes) -> bool:
    """Whether `location` takes in everything under a folder, rather than choosing files by their names."""
    name = location.rstrip("/").rpartition("/")[2]
    is_parent = any(path.startswith(f"{location}/") for path in found)
    if is_parent or not name.strip("*") or suffix_of(name) == "zip":
        return True
    return not _PATTERN.search(name) and not any(path.endswith(f"/{name}") for path in found)
