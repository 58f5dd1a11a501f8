"""Pictures in WebDataset's tar shards. A sample is a run of members whose names agree up to their first dot.

Its cells are the picture, any `extra_columns`, and its label. A place is a sample's number from 1.
A tar file has no index, so only a local one in a modest set is walked to cut it into units;
any other is one unit.
"""

import io
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import orjson

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.formats.base import File, Query
from paceline.data.formats.spans import read_text
from paceline.data.image.columns import LABEL_FILE, is_picture, label_column
from paceline.data.records import Bad, Cells
from paceline.storage.archives import StrictHeader
from paceline.storage.urls import is_url

_SAMPLES_SCANNED = 16
_LARGEST_WALKED_UNIT = 2 << 20
"""Units of this size are those of a set of 1 GiB."""
_SMALLEST_UNIT = 1 << 16
_HIDDEN = re.compile(r"(^|/)(\.[^/]|__)")
_NAME = re.compile(r"((?:.*/)?[^.]*)\.?(.*)", re.DOTALL)


class _ShardSample(NamedTuple):
    key: str
    offset: int
    members: dict[str, bytes | None]
    """By what follows the key. One that is too large is None."""


class WebDataset:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        head = list(islice(_samples(file, query), _SAMPLES_SCANNED))
        if head and not any(_pictures(sample, query) for sample in head):
            raise InputError(f"{file.path} starts with no pictures, so it is no WebDataset shard; unpack it")
        label = None if query.config.labels is False or not head else _find_label(file, head, query)
        layout: Json = {"label": label, "labelled": label is not None}
        file = replace(file, counts="item", units=int(bool(head)), layout=layout)
        if not head or file.compression or is_url(file.path) or unit_bytes > _LARGEST_WALKED_UNIT:
            return file
        cuts, count = [[0, 0]], 0
        for count, sample in enumerate(_samples(file, query, contents=False), 1):
            if sample.offset >= cuts[-1][0] + max(unit_bytes, _SMALLEST_UNIT):
                cuts.append([sample.offset, count - 1])
        layout = file.layout | {"cuts": [*cuts, [file.size, count]]}
        return replace(file, counts="row", units=len(cuts), layout=layout, records=count)

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        (offset, before), (_, last) = file.layout.get("cuts", [[0, 0], [0, None]])[unit : unit + 2]
        samples = islice(_samples(file, query, offset), last and last - before)
        for place, sample in enumerate(samples, before + 1):
            if not file.layout["labelled"] and query.config.labels is not False and _holds_labels(sample):
                raise InputError(f"{file.path} has labels in {sample.key}; unpack it, or set labels = false")
            if place >= start:
                extra = (
                    _label(sample, [name] if name in sample.members else ["json", name])
                    for name in query.config.extra_columns or ()
                )
                cells = _picture(sample, query), *extra, _label(sample, file.layout["label"])
                yield Cells(np.array([place]), [[cell] for cell in cells])


def is_packed_folder(file: File, query: Query) -> bool:
    """Whether it is no shard: its pictures have nothing of their own, and lie in folders or beside labels."""
    head = list(islice(_samples(file, query, contents=False), _SAMPLES_SCANNED))
    pictures = [each for each in head if _pictures(each, query)]
    if not pictures or any(len(each.members) > len(_pictures(each, query)) for each in pictures):
        return False
    samples = head if file.compression or is_url(file.path) else _samples(file, query, contents=False)
    return all("/" in each.key for each in pictures) or any(map(_holds_labels, samples))


def _holds_labels(sample: _ShardSample) -> bool:
    """Whether it is a file of labels, and no sample."""
    names = [f"{sample.key.rpartition('/')[2]}.{ending}" for ending in sample.members]
    has_picture = any(map(is_picture, names))
    is_table = any(LABEL_FILE.search(name) or name.endswith((".csv", ".jsonl")) for name in names)
    return is_table and not has_picture


def _find_label(file: File, head: list[_ShardSample], query: Query) -> list[str] | None:
    """A member's ending, and after "json" a key."""
    ways: dict[str, list[str]] = {}
    for sample in (each for each in head if _pictures(each, query)):
        with suppress(ValueError, TypeError):
            ways |= {key: ["json", key] for key in {**orjson.loads(sample.members.get("json") or b"")}}
        endings = (each for each in sample.members if each != "json" and each not in _pictures(sample, query))
        ways |= {ending.removesuffix(".txt"): [ending] for ending in endings}
    names = [name for name, way in ways.items() if any(_label(sample, way) is not None for sample in head)]
    named = label_column(query.config, file.path, names)
    if str(named) not in names and (named is not None or is_packed_folder(file, query)):
        raise InputError(
            f"the samples of {file.path} have no {named or 'label'!r}. Name their member or JSON key in "
            "`label`, unpack the file if it has class folders or a table, or set labels = false."
        )
    return None if named is None else ways[str(named)]


def _label(sample: _ShardSample, way: list[str] | None) -> Any:
    if not way or not (data := sample.members.get(way[0])):
        return None
    with suppress(ValueError, AttributeError):
        return orjson.loads(data).get(way[1]) if way[1:] else data.decode("utf-8-sig")
    return None


def _pictures(sample: _ShardSample, query: Query) -> list[str]:
    named = query.config.image_column
    return [each for each in sample.members if (each == named if named else is_picture(f".{each}"))]


def _picture(sample: _ShardSample, query: Query) -> Any:
    match _pictures(sample, query):
        case []:
            return Bad(f"{sample.key}: the sample has no picture")
        case [ending]:
            return {"bytes": sample.members[ending] or query.too_large, "path": f"{sample.key}.{ending}"}
    return Bad(f"{sample.key}: the sample has several pictures; name the ending of one in image_column")


def _samples(file: File, query: Query, offset: int = 0, *, contents: bool = True) -> Iterator[_ShardSample]:
    def parts(header: tarfile.TarInfo) -> tuple[str, ...]:
        return _NAME.findall(header.name.removeprefix("./"))[0]  # type: ignore[no-any-return]

    with _open(file, query, offset) as tar:
        headers = (each for each in iter(tar.next, None) if each.isfile() and not _HIDDEN.search(each.name))
        for key, group in groupby(headers, lambda header: parts(header)[0]):
            sample = None
            for header in group:
                sample = sample or _ShardSample(key, header.offset, {})
                stream = tar.extractfile(header) if contents and header.size <= query.record_limit else None
                sample.members[parts(header)[1].lower()] = stream.read() if stream else None
                tar.members.clear()  # type: ignore[attr-defined]
            assert sample
            yield sample


@contextmanager
def _open(file: File, query: Query, offset: int) -> Iterator[tarfile.TarFile]:
    try:
        with _Pieces(read_text(file, query)) if file.compression else query.open(file) as stream:
            if offset:
                stream.seek(offset)
            mode: Any = "r|" if file.compression else "r:"
            with tarfile.open(fileobj=stream, mode=mode, tarinfo=StrictHeader) as tar:
                yield tar
    except tarfile.TarError as error:
        raise InputError(f"{file.path} is cut short or damaged ({error}); fetch it again") from None


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = filter(None, pieces), io.BytesIO()

    def read(self, count: int = -1) -> bytes:
        if not (data := self._piece.read(count)):
            self._piece = io.BytesIO(next(self._pieces, b""))
            data = self._piece.read(count)
        return data
