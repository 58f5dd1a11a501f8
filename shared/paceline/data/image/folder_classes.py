"""Decides what the classes of a folder of pictures are, and keeps held-out pictures out of training."""

import logging
import posixpath
import re
from collections.abc import Collection
from typing import Any

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.data.image.columns import PICTURE_SUFFIXES
from paceline.data.image.folder_listing import FolderContents, PictureFile, list_folder
from paceline.data.image.folders import group_by_folder, without_links
from paceline.data.image.label_tables import (
    find_extra_columns,
    find_tables,
    group_by_label,
    split_settings,
    tables_of_splits,
)
from paceline.data.splits.files import resolved
from paceline.data.splits.names import plain_splits

log = logging.getLogger(__name__)

_Groups = dict[str, list[Any]]
_NAMES_JUDGED = 2000


class NoPictures(InputError):
    pass


def scan_folder(
    config: DataConfig,
    source: SourceConfig,
    location: str,
    known: Collection[str],
    held_out: set[str] | None,
    split: Split,
) -> list[Json]:
    """One group for each class: a label in a table, or else a subfolder, or else the whole folder.

    `known` are names that are sure to be classes. For training, `held_out` has the real paths to leave out.
    """
    contents = list_folder(location, config.cache_dir)
    if not contents.pictures:
        raise NoPictures(f"{location} holds no pictures ({', '.join(PICTURE_SUFFIXES)}); check the path")
    root, reached = contents.root, group_by_folder(contents.pictures)
    kept = _without_held_out(root, reached, held_out or set())
    has_classes = len(kept.keys() - {""}) > 1
    wants_tables = config.labels is not False or location.endswith(tuple(contents.tables))
    metadata = find_tables(config, source, location, contents, has_classes) if wants_tables else None
    if not metadata and held_out is not None and (config.labels is False or not has_classes):
        metadata = tables_of_splits(config, source, contents)
    if metadata:
        metadata |= {} if held_out is None else split_settings(source, split)
        groups = reached = group_by_label(contents, metadata, config.cache_dir)
    elif inner := _wrapped_folder(config, location, contents, kept, known):
        return scan_folder(config, source, inner, known, held_out, split)
    else:
        groups = _one_class_each(config, root, kept)
    names = [entry.name for entries in groups.values() for entry in entries if isinstance(entry, PictureFile)]
    _check_not_held_out(root, names, held_out or set())
    if not metadata or metadata["is_whole"]:
        _check_not_splits(root, names, () if metadata else known, is_training=held_out is not None)
    extra = {"extra": find_extra_columns(config, source, contents)} if config.extra_columns else {}
    return [
        {
            "class": group or root.rstrip(":").rpartition("/")[2],
            "location": location,
            "group": group,
            "count": len(entries),
            "size": sum(entry.size for entry in entries),
            "digest": digest(entries),
            "has_repeats": len(entries) < len(reached[group]),
        }
        | ({"metadata": metadata} if metadata else {})
        | extra
        for group, entries in sorted(groups.items())
    ]


def _without_held_out(root: str, groups: _Groups, held_out: set[str]) -> _Groups:
    """Less the subfolders that are held out whole, unless all are."""
    kept = {
        group: entries
        for group, entries in groups.items()
        if not held_out or any(path not in held_out for path in resolved(f"{root}/{e.name}" for e in entries))
    }
    return kept or groups


def _check_not_held_out(root: str, names: list[str], held_out: set[str]) -> None:
    if held_out and (both := held_out.intersection(resolved(f"{root}/{name}" for name in names))):
        raise InputError(
            f"{len(both):,} training pictures, such as {min(both)}, are held out for validation or test too. "
            "Keep those apart from `path`, or hold out a fraction, as in validation = 0.05."
        )


def _wrapped_folder(
    config: DataConfig, location: str, contents: FolderContents, groups: _Groups, known: Collection[str]
) -> str | None:
    """The only subfolder, if the classes lie within it."""
    if len(groups.keys() - {""}) != 1 or config.labels is False or not groups.keys().isdisjoint(known):
        return None
    inner = max(groups)
    folders = {posixpath.dirname(entry.name) for entry in groups[inner]}
    has_table = any(name.startswith(f"{inner}/") for name in contents.tables)
    if not has_table and len(folders - {posixpath.commonpath(folders)}) < 2:
        return None
    if re.search(r"[*?\[]", location.removeprefix(contents.root)):
        raise InputError(
            f"{contents.root} only wraps the folder {inner}. Name that in its place, or if "
            f'it is one class, set classes = ["{inner}"].'
        )
    return f"{contents.root}/{inner}"


def _one_class_each(config: DataConfig, root: str, groups: _Groups) -> _Groups:
    groups = {group: without_links(root, entries) for group, entries in groups.items()}
    labelled = [entry for group in filter(None, groups) for entry in groups[group]]
    if len(kept := without_links(root, labelled)) < len(labelled):
        repeat = f"{root}/{min(set(labelled) - set(kept)).name}"
        raise InputError(f"{repeat} is a link to a picture that another class holds too; remove it from one")
    if len(groups) > 1 and config.labels is not False and (loose := groups.pop("", None)):
        example = f"{root}/{loose[0].name}"
        log.warning("leaving out %d pictures in no class folder, such as %r", len(loose), example)
    return groups


def _check_not_splits(root: str, names: list[str], known: Collection[str], *, is_training: bool) -> None:
    """A class may be called "train", and a picture test.png. Only names of two splits leave no doubt."""
    names = [name for name in names if name.partition("/")[0] not in known or name.count("/") > 1]
    folders = sorted({f"{name.rpartition('/')[0]}/" for name in names if "/" in name})
    by_folder = {
        path: each for path, each in plain_splits(folders).items() if path.split("/")[0] not in known
    }
    below = plain_splits([path.partition("/")[2] for path in folders if path.count("/") > 1])
    by_file = plain_splits([posixpath.basename(name) for name in names[:: len(names) // _NAMES_JUDGED + 1]])
    named = sorted({path.partition("/")[0] for path in by_folder or below})[:6]
    splits = {*by_folder.values(), *below.values()}
    if len(splits) > 1 or (is_training and splits - {"train"} and len(folders) > 1):
        raise InputError(
            f"the folders of {root} are splits ({', '.join(named)}), not classes; set path to those for "
            "training, and validation to others. If they are classes, list them in `classes`."
        )
    if is_training and {*by_file.values()} > {"train"} and len(by_file) > min(len(names), _NAMES_JUDGED) / 2:
        example = next(name for name, split in by_file.items() if split != "train")
        raise InputError(
            f"the pictures of {root} are named as splits, such as {example}. Choose those for training with "
            "a glob in `path`."
        )
