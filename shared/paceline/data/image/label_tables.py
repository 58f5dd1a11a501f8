"""Pictures whose labels are in a table beside them, such as metadata.csv."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.config.data_source import SPLIT_KEYS
from paceline.data.formats.base import Query
from paceline.data.formats.dispatch import read_cells, read_rows
from paceline.data.image.columns import LABEL_COLUMNS, class_of, first_column, label_column, name_column
from paceline.data.image.folder_listing import FolderContents, PictureFile, is_table
from paceline.data.image.missed_labels_check import check_unread_labels
from paceline.data.listing.file_scan import column_names, scan_files
from paceline.data.records import Bad
from paceline.data.splits.column import splits_of, usual_split_columns
from paceline.data.splits.names import hinted_split

_KEYS = {"encoding", "delimiter", "quoting", "escape", "header", "columns", "sheet", "records_key"}
_WHOLE = {"split_column": False}
_ROWS_JUDGED = 200
_USUAL_TABLE = re.compile(r"(^|/)(metadata|labels)\.[^/]*$", re.IGNORECASE)


class BadPictureFile(NamedTuple):
    name: str
    size: int
    reason: str


def find_tables(
    config: DataConfig, source: SourceConfig, location: str, contents: FolderContents, has_classes: bool
) -> Json | None:
    """What `group_by_label` needs, if a table names the pictures. Beside class folders, few tables count."""
    is_named = is_table(location)
    usual = [name for name in contents.tables if _USUAL_TABLE.search(name)]
    at_top = [] if has_classes and config.label is None else [n for n in contents.tables if "/" not in n]
    settings = source.model_dump(include=_KEYS, exclude_none=True)
    found = {}
    for name in usual or (contents.tables if is_named else at_top):
        if columns := _find_columns(config, contents, name, settings, has_classes):
            found[name] = columns
    others = [name for name in contents.others if name not in found]
    found = {name: columns for name, columns in found.items() if is_named or len(columns) > 1}
    if len(found) > 1 and not usual:
        raise InputError(f"several tables label {location}: {', '.join(found)}. Name one in its place.")
    if found:
        return {"tables": found, "settings": settings, "is_whole": not is_named, "classes": config.classes}
    if is_named or config.label is not None:
        raise InputError(f"no table in {location} names its pictures; set image_column, or remove `label`")
    check_unread_labels(config, source, contents._replace(others=others), has_classes)
    return None


def tables_of_splits(config: DataConfig, source: SourceConfig, contents: FolderContents) -> Json | None:
    """As `find_tables`, for a table that gives no labels and still says which pictures are held out."""
    settings, found = source.model_dump(include=_KEYS, exclude_none=True), {}
    for name in (name for name in contents.tables if _USUAL_TABLE.search(name)):
        query = _query(contents, name, settings, config.cache_dir)
        if source.has_split_column or usual_split_columns(query, column_names(query, "train")):
            found[name] = _find_columns(config, contents, name, settings, True)[:1]
    tables = {name: columns for name, columns in found.items() if columns}
    is_used = tables and source.split_column is not False
    return {"tables": tables, "settings": settings, "is_whole": True, "classes": None} if is_used else None


def split_settings(source: SourceConfig, split: Split) -> Json:
    """With these, `group_by_label` leaves out the pictures that a table puts in other splits."""
    settings = source.model_dump(include={*SPLIT_KEYS}, exclude_none=True)
    return {"split": split if source.has_split_column else "train", "split_settings": settings}


def group_by_label(contents: FolderContents, metadata: Json, cache_dir: str | None) -> dict[str, list[Any]]:
    """Rows and pictures that lack their other half are bad records, at the end of the first class."""
    finder, labels, bad = _PictureFinder(contents.pictures), dict[PictureFile, str | None](), []
    settings, left_out = metadata["settings"] | metadata.get("split_settings", _WHOLE), set()
    for table, columns in metadata["tables"].items():
        for split, name, *label in _rows_with_splits(_query(contents, table, settings, cache_dir), columns):
            named = class_of(label[0] if label else 0, metadata.get("classes"))
            if fault := next((each for each in (name, split) if isinstance(each, Bad)), None):
                bad.append(BadPictureFile(table, 0, fault.reason))
            elif split != metadata.get("split", "train"):
                left_out.add(finder.find(name, table))
            elif not (entry := finder.find(name, table)):
                bad.append(BadPictureFile(str(name), 0, f"{table} names it, and it is missing or not unique"))
            elif labels.setdefault(entry, named) != named:
                raise InputError(f"{contents.root}/{table} gives {entry.name} two labels; keep one")
    groups = defaultdict[str, list[Any]](list)
    for entry in (each for each in contents.pictures if each not in left_out):
        if label_name := labels.get(entry):
            groups[label_name].append(entry)
        elif entry in labels or metadata["is_whole"]:
            bad.append(BadPictureFile(entry.name, 0, f"it has no label in {next(iter(metadata['tables']))}"))
    if not groups:
        raise InputError(f"no picture of {contents.root} has a label; check `label`, or set labels = false")
    groups[min(groups)] += bad
    return dict(groups)


def find_extra_columns(config: DataConfig, source: SourceConfig, contents: FolderContents) -> Json:
    """What `extra_cells` needs, with a digest of what it gives."""
    settings = source.model_dump(include=_KEYS, exclude_none=True)
    usual = [name for name in contents.tables if _USUAL_TABLE.search(name)]
    found = {name: _find_columns(config, contents, name, settings, True) for name in usual or contents.tables}
    tables = {name: [columns[0], *(config.extra_columns or ())] for name, columns in found.items() if columns}
    if not tables:
        raise InputError(
            f"extra_columns needs a table that names the pictures of {contents.root}, such as metadata.csv"
        )
    extra = {"tables": tables, "settings": settings}
    return extra | {"digest": digest(repr(extra_cells(contents, extra, config.cache_dir)))}


def extra_cells(contents: FolderContents, extra: Json, cache_dir: str | None) -> dict[str, list[Any]]:
    """By the picture's name."""
    finder, cells = _PictureFinder(contents.pictures), dict[str, list[Any]]()
    for table, columns in extra["tables"].items():
        for name, *row in _rows(_query(contents, table, extra["settings"], cache_dir), columns):
            if (entry := finder.find(name, table)) and cells.setdefault(entry.name, row) != row:
                raise InputError(f"{contents.root}/{table} has two rows for {entry.name}; keep one")
    return cells


class _PictureFinder:
    """A table names a picture by its path from the table, or else by its file's name, ending or not."""

    def __init__(self, pictures: list[PictureFile]) -> None:
        self._by_path = {entry.name: entry for entry in pictures}
        self._by_name = defaultdict(list)
        for entry in pictures:
            name = posixpath.basename(entry.name)
            for key in (name, name.rpartition(".")[0]):
                self._by_name[key].append(entry)

    def find(self, cell: Any, table: str) -> PictureFile | None:
        name = str(cell).strip().replace("\\", "/")
        path = posixpath.normpath(posixpath.join(posixpath.dirname(table), name))
        if entry := self._by_path.get(path):
            return entry
        found = self._by_name.get(posixpath.basename(name), [])
        if "/" in name:  # test/1.png is not train/1.png.
            found = [each for each in found if f"/{name}".endswith(f"/{each.name}")]
        elif len(found) > 1 and (split := hinted_split(table)):  # As trainLabels.csv beside train/ and test/.
            found = [each for each in found if hinted_split(each.name) == split]
        return found[0] if len(found) == 1 else None


def _find_columns(
    config: DataConfig, contents: FolderContents, table: str, settings: Json, has_classes: bool
) -> list[str | int]:
    """That of the pictures' names, if there is one, and then that of their labels, if there is one."""
    where, finder = f"{contents.root}/{table}", _PictureFinder(contents.pictures)
    names = column_names(query := _query(contents, table, settings, config.cache_dir), "train")
    has_header = settings.get("header") is not False or "columns" in settings
    if names and has_header and finder.find(names[0], table) and not first_column(LABEL_COLUMNS, names):
        raise InputError(f"{where} has no header; set header = false, image_column = 0 and label = 1")
    keys: list[Any] = [n for n in names if names.count(n) == 1] if has_header else list(range(len(names)))
    label = first_column(LABEL_COLUMNS, names) if config.label is None else config.label
    named = config.image_column
    candidates = [key for key in keys if key != label] if named is None else [named]
    if not names or not candidates:
        return []
    # With no header, it takes the label's number to show what the delimiter is.
    wanted = candidates if has_header or label is None else [*candidates, label]
    rows = _rows(query, wanted)
    head = list(islice((row for row in rows if any(finder.find(cell, table) for cell in row)), _ROWS_JUDGED))
    columns = dict(zip(candidates, zip(*head, strict=True), strict=False))
    if (pictures := name_column(config, where, columns, lambda cell: finder.find(cell, table))) is None:
        return []
    others = [name for name in names if name != str(pictures)]
    label = label_column(config, where, others, is_sure=not has_classes)
    return [pictures] if label is None else [pictures, label]


def _query(contents: FolderContents, table: str, settings: Json, cache_dir: str | None) -> Query:
    keys = {"kind": "image", "path": [f"{contents.root}/{table}"], "cache_dir": cache_dir}
    config = DataConfig.parse(keys | settings)
    return Query(config, config, [])


def _rows(query: Query, columns: list[Any]) -> Iterator[tuple[Any, ...]]:
    query = replace(query, columns=columns, source=query.source.model_copy(update=_WHOLE))
    return (row for file in scan_files(query, "train") for row in read_rows(query, file))


def _rows_with_splits(query: Query, columns: list[Any]) -> Iterator[tuple[Any, ...]]:
    query = replace(query, columns=columns)
    for file in scan_files(query, "train"):
        for cells in (cells for unit in range(file.units) for cells in read_cells(query, file, unit)):
            splits = splits_of(cells.splits, query) if cells.splits else ["train"] * len(cells.places)
            yield from zip(splits, *cells.columns, strict=True)
