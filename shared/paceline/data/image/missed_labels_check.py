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
_USUAL = re.compile(r"(^|/)(metadata|labels|dataset)\.[^/]*$", re.IGNORECASE)
_FILES_READ = 20


def check_unread_labels(
    config: DataConfig, source: SourceConfig, folder: FolderContents, has_classes: bool
) -> None:
    """For a folder none of whose tables gives labels. Class folders are doubted only by a usual table."""
    inside = [f"{folder.root}/{name}" for name in folder.others if not has_classes or _USUAL.search(name)]
    is_alone = not (has_classes or config.mix) and source.locations("train") == [folder.root]
    beside = sorted(map(str, filter(Path.is_file, Path(folder.root).parent.glob("*.*")))) if is_alone else []
    paths = [path for path in inside + beside if path.lower().endswith(_SUFFIXES)]
    if not paths or config.labels is False or config.classes:
        return
    names = {posixpath.basename(entry.name) for entry in folder.pictures}
    stems = {name.rpartition(".")[0] for name in names}
    not_captions = (path for path in paths if Path(path).stem not in stems or path.endswith(".cls"))
    for path in islice(not_captions, _FILES_READ):
        name, head = posixpath.basename(path), _head(path, config.cache_dir)
        words, header = set(re.findall(r"[\w.-]+", head)), re.findall(r"\w+", head[:200].partition("\n")[0])
        says_labels = LABEL_FILE.search(name) or first_column(LABEL_COLUMNS, header)
        is_suspect: object = says_labels or words & names
        if has_classes:
            is_suspect = says_labels and any(map(is_picture, words))
        elif path in beside:
            is_for_folder = says_labels or name.startswith(Path(folder.root).name)
            is_suspect = words & names or (is_for_folder and words & stems)
        if is_suspect:
            raise InputError(
                f"{path} seems to hold labels, but none were read from it for {folder.root}. If it is "
                "a table that names the pictures, set path to it, with image_column and label. Otherwise "
                "set labels = false, or list the class folders in `classes`."
            )


def _head(path: str, cache_dir: str | None) -> str:
    with suppress(InputError), open_file(path, cache_dir, download=False) as stream:
        return stream.read(1 << 16).decode(errors="ignore")
    return ""
