"""Refuses pictures that would all get one class while a file near them seems to hold their labels."""

import posixpath
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from paceline.base.errors import InputError
from paceline.config.data import DataConfig, SourceConfig
from paceline.data.image.columns import LABEL_COLUMNS, LABEL_FILE, first_column, is_picture
from paceline.data.image.folder_listing import FolderContents
from paceline.storage.files import open_file

_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet", ".mat", ".npy", ".cls")
_FILES_READ = 20


def check_unread_labels(
    config: DataConfig, source: SourceConfig, contents: FolderContents, has_classes: bool
) -> None:
    """For a folder none of whose tables gives labels. Class folders are doubted only by a usual table."""
    if config.labels is False or config.classes:
        return
    names = {posixpath.basename(entry.name) for entry in contents.pictures}
    stems = {name.rpartition(".")[0] for name in names}
    inside = [f"{contents.root}/{name}" for name in contents.others]
    is_alone = not (has_classes or config.mix) and source.locations("train") == [contents.root]
    beside = sorted(map(str, Path(contents.root).parent.glob("*.*"))) if is_alone else []
    paths = (path for path in inside + beside if path.lower().endswith(_SUFFIXES))
    # A file that is named like a picture is its caption.
    paths = (path for path in paths if Path(path).stem not in stems or path.endswith(".cls"))
    for path in islice(paths, _FILES_READ):
        name, head = posixpath.basename(path), _head(path, config.cache_dir)
        words = set(re.findall(r"[\w.-]+", head))
        header = re.findall(r"\w+", head[:200].partition("\n")[0])
        says_labels = LABEL_FILE.search(name) or first_column(LABEL_COLUMNS, header)
        if has_classes:
            is_usual = name.lower().startswith(("metadata.", "labels.", "dataset."))
            is_suspect: object = is_usual and says_labels and any(map(is_picture, words))
        else:
            is_for_folder = says_labels or name.startswith(posixpath.basename(contents.root))
            is_suspect = words & names or (is_for_folder and words & stems if path in beside else says_labels)
        if is_suspect:
            raise InputError(
                f"{path} seems to hold labels, but none were read from it for {contents.root}. If it is "
                "a table that names the pictures, set path to it, with image_column and label. Otherwise "
                "set labels = false, or list the class folders in `classes`."
            )


def _head(path: str, cache_dir: str | None) -> str:
    with suppress(InputError), open_file(path, cache_dir, download=False) as stream:
        return stream.read(1 << 16).decode(errors="ignore")
    return ""
