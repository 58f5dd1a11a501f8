"""Every location is a string: a local path or an fsspec URL."""

import os
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.url_secrets import conceal, is_concealed, reveal

FileSystem = Any
"""An `fsspec.AbstractFileSystem`; fsspec ships no types."""


def is_url(location: str) -> bool:
    return "://" in location


def anchor(location: str, folder: Path) -> str:
    """Make a path absolute, starting at `folder`. A URL only loses its secrets."""
    if is_url(location):
        return conceal(location)
    return os.path.normpath(folder.absolute() / Path(location).expanduser())


def with_secrets(location: str) -> str:
    """The URL to make a request to."""
    if is_concealed(url := reveal(location)):
        raise InputError(
            f"{location} needs its password or token, which a run folder never keeps. Use your own job "
            "file, or give the whole URL again, as in data.path=URL."
        )
    return url


def locate(location: str) -> tuple[FileSystem, str]:
    """The file system that holds `location`, and the path within it. Listings are never cached."""
    import fsspec

    options = {"use_listings_cache": False} if is_url(location) else {}
    try:
        filesystem, path = fsspec.url_to_fs(with_secrets(location), **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {location}: {error}") from None
    return filesystem, path
