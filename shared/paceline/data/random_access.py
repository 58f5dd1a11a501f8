"""Reaches any good record of a split by its number, in file order.

One pass over the data notes where each *page*, a run of some kilobytes of records, starts and how many good
ones it holds. So the index stays small, and a lookup reads one page. Recent pages are kept.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.formats.base import File
from paceline.data.kinds import kind_of
from paceline.data.listing import files_of
from paceline.data.record_counts import (
    FAULTS_KEPT,
    RecordCounts,
    check_mostly_good,
    count_causes,
    count_other_encoding,
    report_faults,
)
from paceline.data.records import Bad, Block
from paceline.data.units import UnitReader, read_unit

_PAGE_BYTES = 16 << 10
_NO_LIMIT = 1 << 62
_BYTES_KEPT = 32 << 20


class _Page(NamedTuple):
    file: int
    unit: int
    place: int
    records: int
    """Bad ones included."""


class Pages:
    def __init__(self, config: DataConfig, listing: Json) -> None:
        (source,) = listing["sources"]
        self._config, self._split, self._kind = config, listing["split"], kind_of(config)
        self._query = self._kind.query(config.sources(self._split)[source["entry"]])
        self._files = files_of(source)
        self._pages: list[_Page] = []
        self._firsts = [0]
        self._kept: OrderedDict[int, tuple[list[Any], int]] = OrderedDict()
        self._kept_bytes = 0
        self.tally = RecordCounts()
        for file in self._files:
            self._check_seekable(file)
        for page, block in self._scan():
            self._note(page, block)
        check_mostly_good(self.tally, self._split, config)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect_right(self._firsts, index) - 1
        if number not in self._kept:
            self._keep(number)
        self._kept.move_to_end(number)
        return self._kept[number][0][index - self._firsts[number]]

    def _check_seekable(self, file: File) -> None:
        is_one_record = file.format == "text" and self._query.source.documents == "file"
        if (
            file.counts in ("line", "item")
            and file.units
            and not is_one_record
            and file.format != "sentences"
        ):
            raise InputError(
                f"{file.path} can only be read from its start, as can any file that is compressed, not UTF-8 "
                "or a JSON array, and a Source without __getitem__. Use paceline.Loader for it."
            )

    def _scan(self) -> Iterator[tuple[_Page, Block]]:
        for index, file in enumerate(self._files):
            # Where a lookup reads from the start of its unit anyway, small pages would gain nothing.
            size = _PAGE_BYTES if file.counts == "byte" else _NO_LIMIT
            for unit in range(file.used_units):
                for block in read_unit(self._kind, self._query, self._split, file, index, unit):
                    for part in _cut(block, size):
                        yield _Page(index, unit, int(part.places[0]), len(part)), part

    def _note(self, page: _Page, block: Block) -> None:
        bad = [(int(block.places[at]), r.reason) for at, r in enumerate(block.records) if isinstance(r, Bad)]
        origin, room = self._files[page.file].origin, FAULTS_KEPT - len(self.tally.faults)
        faults = [origin.fault(place, reason, self._config.cache_dir) for place, reason in bad[:room]]
        report_faults(RecordCounts(skipped=len(faults), faults=faults), self._config.on_bad_record)
        self.tally += RecordCounts(
            len(block), len(bad), faults, causes=count_causes(reason for _, reason in bad)
        )
        if bad:
            self.tally += count_other_encoding(block.records)
        if len(bad) < len(block):
            self._pages.append(page)
            self._firsts.append(self._firsts[-1] + len(block) - len(bad))

    def _keep(self, number: int) -> None:
        page = self._pages[number]
        file = self._files[page.file]
        unit = read_unit(self._kind, self._query, self._split, file, page.file, page.unit, page.place)
        with closing(UnitReader(unit)) as reader:
            blocks = reader.take(page.records, _NO_LIMIT)
        records = [record for block in blocks for record in block.records if not isinstance(record, Bad)]
        if len(records) != self._firsts[number + 1] - self._firsts[number]:
            raise InputError(f"{file.path} changed while in use")
        while self._kept and self._kept_bytes > _BYTES_KEPT:
            self._kept_bytes -= self._kept.popitem(last=False)[1][1]
        self._kept[number] = records, sum(int(block.sizes.sum()) for block in blocks)
        self._kept_bytes += self._kept[number][1]


def _cut(block: Block, size: int) -> Iterator[Block]:
    starts = np.flatnonzero(np.diff(block.sizes.cumsum() // size, prepend=-1)).tolist()
    return (block.between(start, stop) for start, stop in pairwise([*starts, len(block)]))
