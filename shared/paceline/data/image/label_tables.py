"""Pictures whose labels are in a table beside them, such as metadata.csv."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig
from paceline.data.file_survey import column_names, survey_files
from paceline.data.formats.base import Query
from paceline.data.image.columns import NAME_COLUMNS, class_of, first_column, label_column
from paceline.data.image.folder_listing import Entry, FolderContents, is_table
from paceline.data.records import Bad
from paceline.data.units import read_cells

_KEYS = {"encoding", "delimiter", "quoting", "escape", "header", "columns", "sheet", "records_key"}


class BadEntry(NamedTuple):
    name: str
    size: int
    reason: str


def find_tables(
    config: DataConfig, source: SourceConfig, location: str, contents: FolderContents, *, has_classes: bool
) -> Json | None:
    """What `group_by_label` needs, if a table names the pictures. Beside class folders, few tables count."""
    is_named = is_table(location)
    usual = [
        name
        for name in contents.tables
        if posixpath.basename(name).lower().startswith(("metadata.", "labels."))
    ]
    others = (
        [] if has_classes and config.label is None else [name for name in contents.tables if "/" not in name]
    )
    settings = source.model_dump(include=_KEYS, exclude_none=True)
    found = {}
    for name in usual or (contents.tables if is_named else others):
        if columns := _find_columns(
            config, contents, name, settings, is_named=is_named, has_classes=has_classes
        ):
            found[name] = columns
    if len(found) > 1 and not usual:
        raise InputError(
            f"several tables label the pictures of {location}: {', '.join(found)}. Name one in its place."
        )
    if not found and (is_named or config.label is not None):
        raise InputError(
            f"no table in {location} names its pictures; name their column in image_column, or remove `label`"
        )
    return {"tables": found, "settings": settings, "is_whole": not is_named} if found else None


def group_by_label(contents: FolderContents, metadata: Json, cache_dir: str | None) -> dict[str, list[Any]]:
    """Rows and pictures that lack their other half are bad records, at the end of the first class."""
    find, labels, bad = _Finder(contents.pictures).find, dict[Entry, str | None](), []
    for table, columns in metadata["tables"].items():
        for name, *label in _rows(_query(contents, table, metadata["settings"], columns, cache_dir)):
            if isinstance(name, Bad):
                bad.append(BadEntry(table, 0, name.reason))
            elif not (entry := find(name, table)):
                bad.append(
                    BadEntry(str(name), 0, f"{table} names it, and there is not just one such picture")
                )
            elif labels.setdefault(entry, named := class_of(label[0] if label else 0)) != named:
                raise InputError(f"{contents.root}/{table} gives {entry.name} two labels; keep one")
    groups = defaultdict[str, list[Any]](list)
    for entry in contents.pictures:
        if label_name := labels.get(entry):
            groups[label_name].append(entry)
        elif entry in labels or metadata["is_whole"]:
            bad.append(BadEntry(entry.name, 0, f"it has no label in {next(iter(metadata['tables']))}"))
    if not groups:
        raise InputError(
            f"no picture of {contents.root} has a label in its table; check `label`, or set labels = false"
        )
    groups[min(groups)] += bad
    return dict(groups)


class _Finder:
    """A table names a picture by its path from the table, or else by its file's name, ending or not."""

    def __init__(self, pictures: list[Entry]) -> None:
        self._by_path = {entry.name: entry for entry in pictures}
        short = [
            (key, entry)
            for entry in pictures
            for key in (posixpath.basename(entry.name), posixpath.splitext(posixpath.basename(entry.name))[0])
        ]
        counts = Counter(key for key, _ in short)
        self._by_name = {key: entry for key, entry in short if counts[key] == 1}

    def find(self, cell: Any, table: str) -> Entry | None:
        name = str(cell).strip().replace("\\", "/")
        path = posixpath.normpath(posixpath.join(posixpath.dirname(table), name))
        if entry := self._by_path.get(path):
            return entry
        entry = self._by_name.get(posixpath.basename(name))
        # test/1.png is not train/1.png.
        return entry if entry and ("/" not in name or f"/{name}".endswith(f"/{entry.name}")) else None


def _find_columns(
    config: DataConfig,
    contents: FolderContents,
    table: str,
    settings: Json,
    *,
    is_named: bool,
    has_classes: bool,
) -> list[str | int] | None:
    """That of the pictures' names, and that of their labels. Only a table that is named needs no labels."""
    where, find = f"{contents.root}/{table}", _Finder(contents.pictures).find
    names = column_names(_query(contents, table, settings, [], config.cache_dir), "train")
    if not names:
        return None
    pictures = (
        first_column(NAME_COLUMNS, names) or names[0] if config.image_column is None else config.image_column
    )
    if settings.get("header") is not False and find(pictures, table):
        raise InputError(f"{where} has no header; set header = false, image_column = 0 and label = 1")
    rows = _rows(_query(contents, table, settings, [pictures], config.cache_dir))
    if not any(find(name, table) for name, *_ in rows):
        return None
    others = [name for name in names if name != str(pictures)]
    label = None if config.labels is False else label_column(config, where, others, is_sure=not has_classes)
    return [pictures, label] if label is not None else [pictures] if is_named else None


def _query(
    contents: FolderContents, table: str, settings: Json, columns: list[Any], cache_dir: str | None
) -> Query:
    config = DataConfig.parse(
        {"kind": "image", "path": [f"{contents.root}/{table}"], "cache_dir": cache_dir, **settings}
    )
    return Query(config, config, columns)


def _rows(query: Query) -> Iterator[tuple[Any, ...]]:
    for file in survey_files(query, "train"):
        for unit in range(file.units):
            for cells in read_cells(query, file, unit):
                yield from zip(*cells.columns, strict=True)
