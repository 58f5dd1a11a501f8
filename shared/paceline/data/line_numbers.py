"""Turns a record's place into something that a person can look up.

A unit that starts in the middle of a file knows its byte offsets but not its line numbers. Those are
counted only when a record turns out bad, and the counts are kept, so a file is counted through once.
"""

from functools import lru_cache
from typing import NamedTuple

from paceline.base.errors import PacelineError
from paceline.base.values import Json
from paceline.storage.files import open_file
from paceline.storage.urls import is_url

_STRIDE = 1 << 20
_FARTHEST_LOCAL = 4 << 30
_FARTHEST_REMOTE = 64 << 20


class Origin(NamedTuple):
    path: str
    counts: str
    """What a place in this file counts: "byte", "line", "row", "item", "token" or "picture"."""
    fingerprint: str

    def fault(self, place: int, reason: str, cache_dir: str | None) -> Json:
        where = {self.counts: place}
        if self.counts == "byte" and place <= (_FARTHEST_REMOTE if is_url(self.path) else _FARTHEST_LOCAL):
            try:
                where = {"line": self._line_at(place, cache_dir)}
            except PacelineError:  # A tokenizer's machine need not have the file.
                where = {"byte": place}
        return {"file": self.path, **where, "reason": reason[:300].encode(errors="replace").decode()}

    def _line_at(self, offset: int, cache_dir: str | None) -> int:
        lines = _lines_at_strides(self)
        stride, rest = divmod(offset, _STRIDE)
        with open_file(self.path, cache_dir, download=False) as stream:
            known = min(stride, len(lines) - 1)
            stream.seek(known * _STRIDE)
            for index in range(known, stride):
                lines[index + 1] = lines[index] + stream.read(_STRIDE).count(b"\n")
            return lines[stride] + stream.read(rest).count(b"\n")


@lru_cache(maxsize=256)
def _lines_at_strides(origin: Origin) -> dict[int, int]:
    return {0: 1}
