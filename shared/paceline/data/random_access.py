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
from paceline.data import record_counts
from paceline.data.formats.base import File
from paceline.data.listing.list_files import open_sources
from paceline.data.record_counts import FAULTS_KEPT, RecordCounts, count_bad, report_faults
from paceline.data.records import Bad, Block
from paceline.data.unit_reader import UnitReader

_PAGE_BYTES = 16 << 10
_NO_LIMIT = 1 << 62
_BYTES_KEPT = 32 << 20


class _Page(NamedTuple):
    path: str
    unit: int
    place: int
    records: int
    """Bad ones included."""


class RecordIndex:
    def __init__(self, config: DataConfig, listing: Json) -> None:
        self._config, (self._source,) = config, open_sources(config, listing)
        self._pages: list[_Page] = []
        self._firsts = [0]
        self._kept: OrderedDict[int, tuple[list[Any], int]] = OrderedDict()
        self._kept_bytes = 0
        self.counts = RecordCounts()
        for file in self._source.files:
            self._check_seekable(file)
        for unit, file, block in self._source.read_all():
            # Where a lookup reads from the start of its unit anyway, small pages would gain nothing.
            for part in _cut(block, _PAGE_BYTES if file.counts == "byte" else _NO_LIMIT):
                self._add_page(unit, file, part)
        record_counts.check_mostly_good(self.counts, listing["split"], config)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect_right(self._firsts, index) - 1
        if number not in self._kept:
            self._keep(number)
        self._kept.move_to_end(number)
        return self._kept[number][0][index - self._firsts[number]]

    def _check_seekable(self, file: File) -> None:
        is_one_record = file.format == "text" and self._source.query.source.documents == "file"
        is_stream = file.counts in ("line", "item") and file.format != "sentences"
        if is_stream and file.units and not is_one_record:
            raise InputError(
                f"{file.path} can only be read from its start, as can any file that is compressed, not UTF-8 "
                "or a JSON array, and a Source without __getitem__. Use paceline.Loader for it."
            )

    def _add_page(self, unit: int, file: File, block: Block) -> None:
        found = zip(block.places.tolist(), block.records, strict=True)
        if bad := [(file.origin, place, each.reason) for place, each in found if isinstance(each, Bad)]:
            skipped = count_bad(bad, self._config.cache_dir)
            if len(self.counts.faults) < FAULTS_KEPT:
                report_faults(skipped, self._config.on_bad_record)
            self.counts += skipped + record_counts.count_other_encoding(block.records)
        self.counts += RecordCounts(len(block))
        if len(bad) < len(block):
            self._pages.append(_Page(file.path, unit, int(block.places[0]), len(block)))
            self._firsts.append(self._firsts[-1] + len(block) - len(bad))

    def _keep(self, number: int) -> None:
        page = self._pages[number]
        with closing(UnitReader(self._source.read(page.unit, page.place))) as reader:
            blocks = reader.take(page.records, _NO_LIMIT)
        records = [record for block in blocks for record in block.records if not isinstance(record, Bad)]
        if len(records) != self._firsts[number + 1] - self._firsts[number]:
            raise InputError(f"{page.path} changed while in use")
        while self._kept and self._kept_bytes > _BYTES_KEPT:
            self._kept_bytes -= self._kept.popitem(last=False)[1][1]
        self._kept[number] = records, sum(int(block.sizes.sum()) for block in blocks)
        self._kept_bytes += self._kept[number][1]


def _cut(block: Block, size: int) -> Iterator[Block]:
    starts = np.flatnonzero(np.diff(block.sizes.cumsum() // size, prepend=-1)).tolist()
    return (block.between(start, stop) for start, stop in pairwise([*starts, len(block)]))
