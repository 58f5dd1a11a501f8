"""Every location is a string: a local path or an fsspec URL."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from paceline.base.errors import InputError
from paceline.base.url_secrets import conceal, is_concealed, reveal

FileSystem = Any
"""An `fsspec.AbstractFileSystem`; fsspec ships no types."""

WITHIN = "::/"
"""What lies between an archive's name and its member's."""

_CHAIN = re.compile(r"(zip|tar|gzip|bz2|xz|zstd|simplecache|filecache|blockcache)(?:://(.*?))?::(.+)")

log = logging.getLogger(__name__)


def is_url(location: str) -> bool:
    return "://" in location


def anchor(location: str, folder: Path) -> str:
    """Make a path absolute, starting at `folder`. A URL only loses its secrets."""
    archive, within, member = _unchain(location).rpartition(WITHIN)
    if within:
        return anchor(archive, folder) + within + member
    if is_url(location := member):
        return conceal(location)
    return os.path.normpath(folder.absolute() / Path(location).expanduser())


def _unchain(location: str) -> str:
    """Turn fsspec's zip://MEMBER::ARCHIVE into ARCHIVE::/MEMBER. Compression is detected, not named."""
    if not (chain := _CHAIN.fullmatch(location)):
        return location
    link, member, rest = chain.groups()
    if link.endswith("cache"):
        log.warning("%s:: keeps no copy here; set cache_dir for that", link)
    rest = _unchain(rest).removeprefix("file://")
    return rest + WITHIN + (member or "").lstrip("/") if link in ("zip", "tar") else rest


def with_secrets(location: str, key: str = "data.path") -> str:
    """The URL to make a request to."""
    if is_concealed(url := reveal(location)):
        raise InputError(
            f"{location} needs its password or token, which a run folder never keeps. Use your own job "
            f"file, or give the whole URL again, as in {key}=URL."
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
