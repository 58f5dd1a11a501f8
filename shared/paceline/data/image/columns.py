"""The usual names of pictures' files, and of the columns that hold pictures and their labels."""

import re
from collections.abc import Sequence

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.formats.base import find_column

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".avif", ".jp2"),
    *(".heic", ".heif"),  # Phones save these. They cannot be read, but must not be left out unseen.
)
PICTURE_COLUMNS = ("image", "img", "picture", "photo", "jpg", "png", "image_bytes")
NAME_COLUMNS = (
    *("file_name", "filename", "image_path", "filepath", "file_path", "image_name", "path", "file"),
    *("image", "img", "image_id", "id"),
)
LABEL_COLUMNS = ("label", "cls", "class", "labels", "target", "category", "class_name", "class_id")

_MAY_BE_LABEL = re.compile("label|class|categor|target", re.IGNORECASE)
_NO_LABEL = re.compile(
    r"caption|text|prompt|descr|width|height|size|url|date|name|path|file|id$|^$", re.IGNORECASE
)


def first_column(usual: Sequence[str], names: Sequence[str]) -> str | None:
    return next((names[index] for each in usual if (index := find_column(each, names)) is not None), None)


def label_column(config: DataConfig, where: str, others: Sequence[str], *, is_sure: bool) -> str | int | None:
    """Among the columns beside the pictures'. With `is_sure`, the table is there to label them."""
    if config.label is not None:
        return config.label
    if named := first_column(LABEL_COLUMNS, others):
        return named
    likely = [
        name for name in others if _MAY_BE_LABEL.search(name) or (is_sure and not _NO_LABEL.search(name))
    ]
    if likely:
        raise InputError(
            f"{where} has no column 'label'. Name the one that holds the classes in `label` "
            f"({', '.join(map(repr, likely[:20]))}), or set labels = false."
        )
    return None


def class_of(label: object) -> str | None:
    """A label as text, with 3.0 as "3". None if it is missing, as -1 says too."""
    if isinstance(label, bool):
        return str(int(label))
    text = re.sub(r"^(-?\d+)\.0*$", r"\1", str(label).strip())
    return None if not isinstance(label, str | int | float) or text in ("", "-1", "nan") else text
