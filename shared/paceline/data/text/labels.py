"""The classes of labelled text. They follow from the training data alone, so every split has the same."""

import re
import unicodedata
from itertools import pairwise
from typing import Any

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.formats.base import Query
from paceline.data.formats.dispatch import read_rows
from paceline.data.image.columns import class_of
from paceline.data.listing.file_scan import scan_files
from paceline.data.records import Bad


def text_classes(config: DataConfig) -> list[str]:
    """Sorted, by value if all are numbers. Unless `classes` is set, this reads every label."""
    if config.classes or config.label is None:
        return config.classes or []
    queries = (Query(config, source, [config.label]) for source in config.sources("train"))
    cells = (
        row[0] for query in queries for file in scan_files(query, "train") for row in read_rows(query, file)
    )
    names = set(filter(None, (class_of(cell, None) for cell in cells)))
    if fractions := sorted(name for name in names if re.fullmatch(r"-?\d*\.\d+", name)):
        raise InputError(
            f"the label {config.label!r} holds numbers such as {fractions[0]}, which are no classes. "
            "If they are, list them in `classes`. "
            'A recipe of your own gets them by extra_columns = { NAME = "float" }.'
        )
    for one, other in pairwise(sorted(sorted(names), key=_word)):
        if _word(one) == _word(other):
            raise InputError(
                f"the label is spelt both {one!r} and {other!r}. "
                "If those are two classes, list all in `classes`."
            )
    return sorted(names, key=int if all(re.fullmatch(r"-?\d+", name) for name in names) else str)


def label_number(cell: Any, classes: dict[str, int]) -> int | Bad:
    """Where the classes have names, a number counts them from 0."""
    if isinstance(cell, Bad):
        return cell
    if (name := class_of(cell, classes)) is None:
        return Bad("it has no label; if -1 or the like is a class, list all in `classes`")
    if name in classes:
        return classes[name]
    if name.isdecimal() and int(name) < len(classes) and not any(map(str.isdecimal, classes)):
        return int(name)
    return Bad(f"its label holds {name!r:.40}, which is not a class of the training data")


def _word(name: str) -> str:
    """What stays of a label whoever types it. Signs count, as in C++ or A-."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
