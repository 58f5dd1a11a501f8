"""The usual names of pictures' files, and of the columns that hold pictures and their labels."""

import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.formats.base import find_column
from paceline.data.records import is_missing_label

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

MAY_BE_LABEL = re.compile("label|class|categor|target|annotation", re.IGNORECASE)
LABEL_FILE = re.compile(rf"{MAY_BE_LABEL.pattern}|truth|metadata\.|\.cls$", re.IGNORECASE)
_ROW_NUMBERS = re.compile(r"|index|idx|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)
"""The names of a column that only counts the rows."""
_NO_LABEL = re.compile(
    r"(?<![a-z])(captions?|te?xt|prompts?|description|width|height|size|url|date|(file_?)?path|file(name)?"
    r"|licen[cs]e|split|status|error|exif|hash|sha256)(?![a-z])|^((image|img|photo)_?)?(id|name|key|uid)$",
    re.IGNORECASE,
)


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def first_column(usual: Sequence[str], names: Sequence[str]) -> str | None:
    return next((names[index] for each in usual if (index := find_column(each, names)) is not None), None)


def name_column(config: DataConfig, where: str, columns: dict[Any, Any], find: Callable[[Any], Any]) -> Any:
    """The one whose cells `find` pictures. Any numbers name some of 0.png and 1.png, so they come last."""
    spelt = [key for key, cells in columns.items() if any(is_picture(str(cell)) for cell in cells)]
    counts = {key: len({find(cell) for cell in columns[key]} - {None}) for key in spelt or columns}
    likely = [key for key, count in counts.items() if 2 * count > max(counts.values())]
    if not likely or config.image_column is not None:
        return next(iter(likely), None)
    if named := [key for key in likely if not all(str(cell).isdecimal() for cell in columns[key])]:
        usual = first_column(NAME_COLUMNS, list(map(str, named)))
        chosen = [usual] if usual else named
    else:
        chosen = [key for key in likely if not _ROW_NUMBERS.fullmatch(str(key))]
    if len(chosen) != 1:
        raise InputError(
            f"cannot tell which column of {where} names the pictures; choose among "
            f"{', '.join(map(repr, likely))} in image_column, and set `label`"
        )
    return chosen[0]


def label_column(
    config: DataConfig, where: str, others: Sequence[str], *, is_sure: bool = True
) -> str | int | None:
    """Among the columns beside the pictures'. With `is_sure`, any may be it, unless it plainly is not."""
    if config.labels is False:
        return None
    if config.label is not None:
        return config.label
    others = [name for name in others if name not in (config.extra_columns or ())]
    if named := first_column(LABEL_COLUMNS, others):
        return named
    unknown = [name for name in others if not (_NO_LABEL.search(name) or _ROW_NUMBERS.fullmatch(name))]
    likely = [name for name in others if MAY_BE_LABEL.search(name) or (is_sure and name in unknown)]
    if likely:
        raise InputError(
            f"{where} has no column 'label'. Name the one that holds the classes in `label` "
            f"({', '.join(map(repr, likely[:20]))}), or set labels = false."
        )
    return None


def class_of(label: object, classes: Container[str] | None) -> str | None:
    """A label as text, with 3.0 as "3". None if it is missing, as -1 says too, unless `classes` lists it."""
    if not isinstance(label, str | int | float):
        return None
    text = re.sub(r"^(-?\d+)\.0*$", r"\1", str(int(label) if isinstance(label, bool) else label).strip())
    return None if (text == "-1" or is_missing_label(text)) and text not in (classes or ()) else text
