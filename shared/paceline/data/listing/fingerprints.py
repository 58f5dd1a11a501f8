"""A file's fingerprint: a digest that shows whether it changed, cheap enough to take at every start.

Its prefix says how to take it again: of the whole file, of 16 samples, or (for a remote file) of its start.
"""

import hashlib

from paceline.storage.files import open_file
from paceline.storage.urls import is_url

_SAMPLE = 1 << 15
_SAMPLES = 16
_WHOLE_UP_TO = 256 << 20


def take_fingerprint(path: str, size: int | None, total_size: int, cache_dir: str | None) -> str:
    """`total_size` is that of all the source's files, which bounds the work."""
    if size is not None and size <= _SAMPLE:
        return _fingerprint("whole", path, size, cache_dir)
    method = "start" if is_url(path) else "whole" if total_size <= _WHOLE_UP_TO else "samples"
    return _fingerprint(method, path, size or 0, cache_dir)


def fingerprint_matches(expected: str, path: str, size: int | None, cache_dir: str | None) -> bool:
    return _fingerprint(expected.partition(":")[0], path, size or 0, cache_dir) == expected


def _fingerprint(method: str, path: str, size: int, cache_dir: str | None) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    with open_file(path, cache_dir, download=False) as stream:
        if method == "samples" and size > _SAMPLES * _SAMPLE:
            for index in range(_SAMPLES):
                stream.seek((size - _SAMPLE) * index // (_SAMPLES - 1))
                digest.update(stream.read(_SAMPLE))
        elif method == "start":
            digest.update(stream.read(_SAMPLE))
        else:
            while size > 0 and (piece := stream.read(min(size, 1 << 20))):
                digest.update(piece)
                size -= len(piece)
    return f"{method}:{digest.hexdigest()[:16]}"
