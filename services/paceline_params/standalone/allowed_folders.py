"""Where a client may have a shard save and load."""

import os
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import unquote

from paceline.base.errors import InputError
from paceline.storage.urls import anchor, is_url


class AllowedFolders:
    def __init__(self, root: str | None) -> None:
        """`root` is an absolute path or a URL. With none, any place will do."""
        self.root = root

    @classmethod
    def choose(cls, given: str | None, *, is_private: bool) -> Self:
        """A shard `is_private` if only this machine can reach it."""
        if given or is_private:
            return cls(anchor(given, Path()) if given else None)
        if Path.cwd() == Path.cwd().parent:
            raise InputError("the working folder is /, so clients could save anywhere; give --saves FOLDER")
        return cls(str(Path.cwd()))

    def check(self, *folders: str) -> None:
        for folder in folders:
            if self.root and not _is_within(folder, self.root):
                raise InputError(
                    f"{folder!r} is outside {self.root}, where the shards save and load. "
                    "Name a folder in there, or start them with another --saves."
                )


def _is_within(folder: str, root: str) -> bool:
    folder, root = folder.removeprefix("file://"), root.removeprefix("file://")
    below = folder.removeprefix(root.rstrip("/"))
    if any(sign in below for sign in ("::", "://", "\0")):  # To fsspec, "::" chains file systems.
        return False
    if ".." in PurePosixPath(unquote(folder)).parts:
        return False
    if is_url(root):
        return f"{folder}/".startswith(root.rstrip("/") + "/")
    real = Path(os.path.realpath(folder))
    return Path(folder).is_absolute() and real.is_relative_to(os.path.realpath(root))
