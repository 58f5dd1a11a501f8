"""Reads the records of one unit that belong to a split.

What `take` returns depends only on the unit's sequence of records, never on how a format happened to
group them. That is what lets a reader that is resumed at a place agree with one that never stopped.
"""

from bisect import bisect_right
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from paceline.config.data import Split
from paceline.data.base_kind import Kind
from paceline.data.formats.base import File, Query
from paceline.data.order.shuffle import derive_seed, uniform
from paceline.data.records import Bad, Block
from paceline.data.splits.column import splits_of


def read_unit(
    kind: Kind, query: Query, split: Split, file: File, index: int, unit: int, start: int = 0
) -> Generator[Block, None, None]:
    """`index` is the file's number within its source. No block is empty."""
    low, high = _share(query, split)
    named = split if query.source.has_split_column else "train"  # A fraction is held out of that.
    for cells in kind.read_cells(query, file, unit, start):
        block = kind.records(cells, query, file)
        keep = block.places >= start
        if cells.splits is not None and file.rules > 1:
            splits = splits_of(cells.splits, query)
            found = [splits[row] for row in cells.places.searchsorted(block.places).tolist()]
            keep &= np.array(
                [("train" if isinstance(each, Bad) else each) == named for each in found], np.bool_
            )
            records = [
                why if isinstance(why, Bad) else own for why, own in zip(found, block.records, strict=True)
            ]
            block = replace(block, records=records)
        if high - low < 1:
            # The seed of the job plays no part, so that runs with different seeds are validated alike.
            draws = uniform(derive_seed("held out", index), block.places)
            keep &= (low <= draws) & (draws < high)
        if file.last_place is not None:
            keep &= block.places <= file.last_place
        if keep.any():
            yield block.where(keep)
        if file.last_place is not None and len(cells.places) and cells.places[-1] >= file.last_place:
            return


def _share(query: Query, split: Split) -> tuple[float, float]:
    """The part of [0, 1) whose records belong to `split`."""
    if query.source.has_split_column:
        return 0.0, 1.0
    validation, test = query.source.held_out("validation"), query.source.held_out("test")
    if split == "train":
        return validation + test, 1.0
    if not query.source.held_out(split):
        return 0.0, 1.0
    return (0.0, validation) if split == "validation" else (validation, validation + test)


class UnitReader:
    def __init__(self, blocks: Generator[Block, None, None]) -> None:
        self._blocks = blocks
        self._block: Block | None = None
        self._move_to(0)

    @property
    def place(self) -> int | None:
        """The place of the next record, or None if there is none."""
        return None if self._block is None else int(self._block.places[self._at])

    def take(self, count: int, size: int) -> list[Block]:
        """The next records, until there are `count` of them or they hold at least `size` bytes."""
        taken = []
        while self._block is not None and count > 0 and size > 0:
            before = int(self._ends[self._at - 1]) if self._at else 0
            stop = min(int(self._ends.searchsorted(before + size)) + 1, self._at + count, len(self._block))
            taken.append(self._block.between(self._at, stop))
            count -= stop - self._at
            size -= int(self._ends[stop - 1]) - before
            self._move_to(stop)
        return taken

    def skip_to(self, place: int) -> None:
        while self._block is not None and self._block.places[self._at] < place:
            self._move_to(int(self._block.places.searchsorted(place)))

    def close(self) -> None:
        self._blocks.close()

    def _move_to(self, index: int) -> None:
        self._at = index
        if self._block is None or index == len(self._block):
            self._block, self._at = next(self._blocks, None), 0
            self._ends = np.cumsum(self._block.sizes if self._block is not None else [])


class SourceUnits:
    """The units of one source, numbered through its files."""

    def __init__(self, kind: Kind, query: Query, split: Split, files: list[File]) -> None:
        self.query, self.files, self._kind, self._split = query, files, kind, split
        self._firsts = [0, *accumulate(file.used_units for file in files)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def file_of(self, unit: int) -> int:
        return bisect_right(self._firsts, unit) - 1

    def size_of(self, unit: int) -> int:
        file = self.files[self.file_of(unit)]
        return (file.size or 1 << 20) // file.units + 1

    def read(self, unit: int, start: int = 0) -> Generator[Block, None, None]:
        index = self.file_of(unit)
        file, within = self.files[index], unit - self._firsts[index]
        return read_unit(self._kind, self.query, self._split, file, index, within, start)

    def read_all(self) -> Iterator[tuple[int, File, Block]]:
        """In file order, each block with its unit and its file."""
        for unit in range(len(self)):
            yield from ((unit, self.files[self.file_of(unit)], block) for block in self.read(unit))
