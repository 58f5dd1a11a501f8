"""Finds the changes that a fingerprint misses: deep in a large file, or in a picture that keeps its size.

A file's stamp, which is its time or a server's tag, says whether to look. If that has moved, as after a
touch or a copy, the digest of all its bytes decides. A digest costs a reading, so only so many bytes get
one. Beyond them a new stamp is refused, unless `trust_samples` is set.
"""

from dataclasses import replace
from functools import lru_cache, partial

import xxhash

from paceline.base.digest import digest
from paceline.base.values import Json
from paceline.data.formats.base import File, all_files, with_files
from paceline.data.image.image_set import image_set_paths
from paceline.data.listing.file_scan import for_each_file
from paceline.storage.files import open_file, stamp_of
from paceline.storage.hub import is_hub_dataset
from paceline.storage.urls import is_url

MOST_LOCAL_BYTES = 4 << 30
MOST_REMOTE_BYTES = 256 << 20
CANNOT_COMPARE = (
    "has been written or copied since, and is too large to compare whole. If it is the same, "
    "set `trust_samples` to true among the data's settings"
)


def with_contents(listing: Json) -> Json:
    """The listing with its files' stamps and digests. It is for one that is to be kept."""
    cache_dir, left = listing["cache_dir"], 1.0

    stamps = iter(stamps_in(listing))

    def complete(file: File) -> File:
        nonlocal left
        if (stamp := next(stamps)) is None:
            return file
        left -= (file.size or 0) / (MOST_REMOTE_BYTES if is_url(file.path) else MOST_LOCAL_BYTES)
        contents = _digest(_paths(file, cache_dir), stamp, cache_dir) if left >= 0 else None
        return replace(file, stamp=stamp, digest=contents)

    return with_files(listing, complete)


def stamps_in(listing: Json) -> list[str | None]:
    """As they are now, for each file in turn. One whose fingerprint covers all of it has None."""
    return for_each_file(partial(_stamp, cache_dir=listing["cache_dir"]), all_files(listing))


def hidden_change(file: File, cache_dir: str | None, *, trust_samples: bool) -> str | None:
    """For a file whose size and fingerprint are unchanged."""
    if file.stamp is None or (stamp := _stamp(file, cache_dir)) == file.stamp:
        return None
    if file.digest is None:
        return None if trust_samples else f"{file.path} {CANNOT_COMPARE}"
    is_same = _digest(_paths(file, cache_dir), stamp, cache_dir) == file.digest
    return None if is_same else f"{file.path} has other contents"


def _paths(file: File, cache_dir: str | None) -> tuple[str, ...]:
    return tuple(image_set_paths(file, cache_dir)) if file.counts == "picture" else (file.path,)


def _stamp(file: File, cache_dir: str | None) -> str | None:
    """A file on the hub is named by its commit, and a copy in the cache stands for its file."""
    is_fixed = is_hub_dataset(file.path) or (cache_dir and is_url(file.path))
    is_sampled = file.counts == "picture" or file.fingerprint.startswith(("samples:", "start:"))
    if file.stamp is None and (is_fixed or not is_sampled):
        return None
    return digest([stamp_of(path) for path in _paths(file, cache_dir)])


@lru_cache(maxsize=4096)
def _digest(paths: tuple[str, ...], stamp: str | None, cache_dir: str | None) -> str:
    """`stamp` keeps the cache from answering for another version."""
    hasher = xxhash.xxh3_128()
    for path in paths:
        with open_file(path, cache_dir, download=False) as stream:
            while piece := stream.read(1 << 20):
                hasher.update(piece)
    return hasher.hexdigest()
