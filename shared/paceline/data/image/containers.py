"""Pictures that lie within other files: Parquet, Arrow and WebDataset's tar shards.

A label is a whole number, or the name of a class. For names, a file's layout lists the `classes`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from paceline.base.errors import InputError
from paceline.config.data import Split
from paceline.data.file_scan import column_names, scan_files
from paceline.data.formats.base import File, Query, find_column
from paceline.data.formats.dispatch import read_rows
from paceline.data.image.columns import PICTURE_COLUMNS, class_of, first_column, label_column

CONTAINERS = ("parquet", "arrow", "webdataset")


def scan_containers(query: Query, split: Split) -> Iterator[File]:
    config = query.config
    if config.balance_classes:
        raise InputError("balance_classes works on folders, zip files and LSUN, not on shards or tables")
    names = column_names(query, split)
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
        query = replace(query, columns=[pictures], optional=(), choose_optional=check_unlabelled)
    else:
        query = replace(query, columns=[pictures, label], optional=())
    for file in scan_files(query, split):
        if file.format not in CONTAINERS:
            raise InputError(f"{file.path} is not a picture, nor a Parquet, Arrow or tar file of pictures")
        yield replace(file, layout={"labelled": label is not None, **file.layout, "split": split})


def has_class_names(query: Query, file: File) -> bool:
    return not next(_labels(query, file), "0").isdecimal()


def class_names_in(query: Query, split: Split) -> set[str]:
    """This reads every label, unless they are numbers."""
    names = set()
    for file in scan_containers(query, split):
        if not has_class_names(query, file):
            break
        names |= set(_labels(query, file))
    return names


def _labels(query: Query, file: File) -> Iterator[str]:
    if not file.layout["labelled"]:
        return
    if "names" in file.layout:  # Spares reading the pictures.
        file = replace(file, layout=file.layout | {"names": [None, *file.layout["names"][1:]]})
    yield from filter(None, (class_of(row[1], query.config.classes) for row in read_rows(query, file)))
