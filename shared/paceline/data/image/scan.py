"""Finds the pictures of an image source, and gives each class its label.

Labels follow from the training data alone, over all entries of a mix, so a class has the same label in
every split even where some split lacks a class. Whole numbers in a table are labels as they stand.

Pictures lie in folders, in LSUN databases, or in containers: Parquet, Arrow and WebDataset files.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from paceline.base.errors import InputError, suggest
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.data.formats.base import File, Query, find_column
from paceline.data.formats.detect import format_by_name, suffix_of
from paceline.data.formats.dispatch import FILE_TYPES, read_rows
from paceline.data.formats.user_source import names_user_source
from paceline.data.formats.webdataset import is_packed_folder
from paceline.data.image.columns import PICTURE_COLUMNS, class_of, first_column, label_column
from paceline.data.image.folder_classes import NoPictures, scan_folder
from paceline.data.image.folder_listing import is_table, list_folder
from paceline.data.image.folders import FolderPictures
from paceline.data.image.image_set import image_set_file
from paceline.data.image.lsun import find_databases, scan_databases
from paceline.data.listing.file_scan import column_names, scan_files
from paceline.data.splits.files import find_files, held_out_locations, may_overlap, no_data, resolved
from paceline.storage.files import size_of
from paceline.storage.urls import WITHIN

_CONTAINERS = ("parquet", "arrow", "webdataset")
_FILE_TYPES = {"folder": "folder", "imagenet": "folder", "lsun": "lsun"} | {
    name: form for name, form in FILE_TYPES.items() if form in _CONTAINERS
}


def class_names(config: DataConfig) -> list[str]:
    """By label; none for numbers. Unless `classes` is set, this looks through the training data."""
    names = set[str]()
    if config.classes or config.labels is False:
        return config.classes or []
    for query in _training_queries(config):
        groups = _groups(query, "train", ())
        names.update(_class_names_in(query, "train") if groups is None else _names(groups))
    return sorted(names)


def numbered_classes(config: DataConfig) -> list[str]:
    """Where the labels are numbers, all up to the highest."""
    labels = set[str]()
    for query in _training_queries(config):
        if (groups := _groups(query, "train", ())) is not None:
            labels.update(group["class"] for group in groups)
        else:
            labels.update(
                label for file in _scan_containers(query, "train") for label in _labels(query, file)
            )
    return list(map(str, range(max((int(each) + 1 for each in labels if each.isdecimal()), default=0))))


def scan_pictures(query: Query, split: Split) -> Iterator[File]:
    config, source = query.config, query.source
    is_training_data = split == "train" or bool(source.held_out(split) and not source.has_split_column)
    known = config.classes or ([] if is_training_data else class_names(config))
    groups = _groups(query, split, known)
    if groups is None:
        yield from _with_classes(query, split, known)
        return
    is_all = is_training_data and not config.mix
    classes = known or (_names(groups) if is_all else class_names(config) if is_training_data else [])
    locations = source.locations(split)
    groups = _with_labels(config, groups, classes, ", ".join(locations), must_hold_all=is_all)
    path = locations[0] + (f" and {len(locations) - 1} more" if len(locations) > 1 else "")
    yield image_set_file(path, _format_of(source, split), groups, _order(config, source, split), split)


def _with_classes(query: Query, split: Split, classes: list[str]) -> Iterator[File]:
    """The containers. Where some have labels, one that has none would put its pictures in class 0."""
    config, by_labelled = query.config, dict[bool, str]()
    for file in _scan_containers(query, split):
        if file.units and config.labels is not False:
            is_labelled = file.layout["labelled"]
            if not (is_labelled or by_labelled) and (split != "train" or config.mix) and _has_labels(config):
                by_labelled[True] = "the training data"
            by_labelled[is_labelled] = file.path
            if len(by_labelled) > 1:
                raise InputError(
                    f"{by_labelled[False]} has no labels, though {by_labelled[True]} has; "
                    "leave it out, or set labels = false"
                )
        if config.classes or (file.layout["labelled"] and _has_class_names(query, file)):
            classes = classes or class_names(config)
            file = replace(file, layout=file.layout | {"classes": classes})
        yield file


def _has_labels(config: DataConfig) -> bool:
    """Whether any of the training data has."""
    for query in _training_queries(config):
        if (groups := _groups(query, "train", ())) is None:
            if next(_scan_containers(query, "train")).layout["labelled"]:
                return True
        elif len(groups) > 1 or "metadata" in groups[0]:
            return True
    return False


def _training_queries(config: DataConfig) -> list[Query]:
    sources = (source for source in config.sources("train") if not names_user_source(source, "train"))
    return [
        Query(config, source, ["image", *(config.extra_columns or ())], ["label", "name"])
        for source in sources
    ]


def _names(groups: list[Json]) -> list[str]:
    are_numbers = all("metadata" in group and group["class"].isdecimal() for group in groups)
    return [] if are_numbers else sorted({group["class"] for group in groups})


def _with_labels(
    config: DataConfig, groups: list[Json], classes: list[str], where: str, *, must_hold_all: bool
) -> list[Json]:
    found = sorted({group["class"] for group in groups})
    is_flat = all(group.get("group") == "" for group in groups)
    if config.labels is False:
        return [group | {"class": None, "label": 0} for group in groups]
    if not classes and all(map(str.isdecimal, found)):
        return [group | {"class": None, "label": int(group["class"])} for group in groups]
    if len(classes) == 1 and not config.classes and is_flat:  # No classes, whatever the folder is called.
        return [group | {"class": classes[0], "label": 0} for group in groups]
    if is_flat and not set(found) & set(classes):
        raise InputError(
            f"{where} has no class folders and no table of labels, though the training data has classes. "
            "Put each picture in the folder of its class, or set labels = false."
        )
    absent = [name for name in classes if name not in found]
    if absent and (must_hold_all or len(absent) == len(classes)) and config.classes:
        raise InputError(f"classes names {absent[0]!r}, which {where} lacks. {suggest(absent[0], found)}")
    if not config.classes and (extra := [name for name in found if name not in classes]):
        raise InputError(
            f"{where} has the class {extra[0]!r}, which the training data lacks; "
            "give it the same class folders, or list the classes to read in `classes`"
        )
    labels = {name: label for label, name in enumerate(classes)}
    return [group | {"label": labels[group["class"]]} for group in groups if group["class"] in labels]


def _order(config: DataConfig, source: SourceConfig, split: Split) -> str:
    if config.balance_classes and split == "train":
        if config.shuffle is not True or source.max_samples:
            raise InputError("balance_classes needs shuffle = true, and no max_samples")
        return "balanced"
    return "scattered" if config.shuffle is True and not source.max_samples else "natural"


def _format_of(source: SourceConfig, split: Split) -> str:
    if source.file_type is None:
        return "lsun" if any(map(find_databases, source.locations(split))) else "folder"
    if (name := _FILE_TYPES.get(source.file_type.lower())) is None:
        raise InputError(f"images have no file_type {source.file_type!r}. {suggest('', _FILE_TYPES)}")
    return name


def _groups(query: Query, split: Split, known: Collection[str]) -> list[Json] | None:
    """None if the pictures lie in containers."""
    source, locations = query.source, list(dict.fromkeys(query.source.locations(split)))
    stored: Split = source.stored_split(split)
    if not locations and source.preset:
        raise InputError("the presets hold no pictures; name them in `path` or `dataset`")
    if not locations and not source.dataset:
        raise no_data(split)
    if (form := _format_of(source, split)) == "lsun":
        if query.config.extra_columns:
            raise InputError("LSUN has only pictures; remove extra_columns")
        return [group for location in locations for group in scan_databases(location, stored)]
    folders = [folder for location in locations if (folder := _as_folder(query, location))]
    if form in _CONTAINERS or not folders:
        return None
    if len(folders) < len(locations):
        raise InputError("folders of pictures cannot share a list with other files; use `mix`")
    held_out = _held_out_pictures(query, locations) if stored == "train" else None
    try:
        found = [scan_folder(query.config, source, each, known, held_out, split) for each in folders]
        return list(chain(*found))
    except NoPictures:
        with suppress(InputError):
            if any(format_by_name(path) in _CONTAINERS for path in find_files(query, split)):
                return None
        raise


def _as_folder(query: Query, location: str) -> str | None:
    """An archive of class folders is one too."""
    if (suffix := suffix_of(location)) == "zip":
        return location + WITHIN
    if location.endswith(".tar") and not set(location) & set("*?[{"):
        file = File(location, size_of(location, query.cache_dir), "webdataset")
        return location + WITHIN if is_packed_folder(file, replace(query, download=False)) else None
    return None if FILE_TYPES.get(suffix) in _CONTAINERS and not is_table(location) else location


def _held_out_pictures(query: Query, training: list[str]) -> set[str]:
    """Naming the training folder again holds nothing out; it scores those pictures without augmentation."""
    paths: list[str] = []
    for _, location in held_out_locations(query.config):
        if [location] != training and any(may_overlap(location, each) or is_table(each) for each in training):
            with suppress(InputError):  # Its own split says what is wrong.
                paths += _picture_paths(query, location)
    return set(resolved(paths))


def _picture_paths(query: Query, location: str) -> list[str]:
    if is_table(location):
        groups = scan_folder(query.config, query.source, location, (), None, "test")
        return FolderPictures(groups, query.cache_dir).paths()
    if not (folder := _as_folder(query, location)):
        return []
    root, pictures, *_ = list_folder(folder, query.cache_dir)
    return [f"{root}/{entry.name}" for entry in pictures]


def _scan_containers(query: Query, split: Split) -> Iterator[File]:
    config = query.config
    if config.balance_classes:
        raise InputError("balance_classes works on folders, zip files and LSUN, not on shards or tables")
    names, extra = column_names(query, split), config.extra_columns or {}
    usual = first_column(PICTURE_COLUMNS, names) or "image"
    pictures = usual if config.image_column is None else config.image_column
    where = ", ".join(query.source.locations(split)) or str(query.source.dataset)

    def find_label(where: str, names: Sequence[str]) -> str | int | None:
        at = find_column(pictures, names)
        return label_column(config, where, [name for index, name in enumerate(names) if index != at])

    def check_unlabelled(file: File, names: Sequence[str]) -> Sequence[str]:
        if find_label(file.path, names) is not None:
            raise InputError(f"{file.path} has labels, and the first file has none; set labels = false")
        return ()

    if (label := find_label(where, names)) is None:
        query = replace(query, columns=[pictures, *extra], optional=(), choose_optional=check_unlabelled)
    else:
        query = replace(query, columns=[pictures, *extra, label], optional=())
    for file in scan_files(query, split):
        if file.format not in _CONTAINERS:
            raise InputError(f"{file.path} is not a picture, nor a Parquet, Arrow or tar file of pictures")
        yield replace(file, layout={"labelled": label is not None, **file.layout, "split": split})


def _has_class_names(query: Query, file: File) -> bool:
    return not next(_labels(query, file), "0").isdecimal()


def _class_names_in(query: Query, split: Split) -> set[str]:
    """This reads every label, unless they are numbers."""
    names = set()
    for file in _scan_containers(query, split):
        if not _has_class_names(query, file):
            break
        names |= set(_labels(query, file))
    return names


def _labels(query: Query, file: File) -> Iterator[str]:
    if not file.layout["labelled"]:
        return
    if "names" in file.layout:  # Spares reading the pictures.
        file = replace(file, layout=file.layout | {"names": [None, *file.layout["names"][1:]]})
    yield from filter(
        None,
        (
            class_of(row[1 + len(query.config.extra_columns or ())], query.config.classes)
            for row in read_rows(query, file)
        ),
    )
