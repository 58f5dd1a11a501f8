"""Reads one source's share of one lane, interleaving several open units.

Each draw takes a few records from one open unit, chosen in proportion to the units' sizes, so that a
large file and a small one are both spread over the whole time that they are open.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from paceline.data.order.shuffle import derive_seed, permutation
from paceline.data.records import Block
from paceline.data.unit_reader import SourceUnits, UnitReader
from paceline.wire.cursor import InterleaverState

_GOLDEN = 0x9E3779B97F4A7C15
"""Its multiples, modulo 2**64, are spread more evenly than random numbers."""


class Interleaver:
    """`restore` and `state` carry everything that matters. Open readers are only a cache."""

    def __init__(self, source: SourceUnits, share: list[int], seed: int | None, width: int) -> None:
        """`share` is the units of the first pass. A `seed` reorders them for each later one."""
        self._source = source
        self._share = self._order = share
        self._seed = seed
        self._width = width
        self._readers: dict[int, UnitReader] = {}
        self.passes = 0
        self.restore(None)

    def restore(self, state: InterleaverState | None) -> None:
        state = state or {"passes": 0, "next": 0, "draws": 0, "found": False, "open": []}
        self._begin_pass(state["passes"])
        self._next = state["next"]
        self._draws = state["draws"]
        self._found = state["found"]
        self._open = [list(slot) for slot in state["open"]]
        self._fill()
        for unit in self._readers.keys() - {unit for unit, _ in self._open}:
            self._readers.pop(unit).close()

    def state(self) -> InterleaverState:
        return {
            "passes": self.passes,
            "next": self._next,
            "draws": self._draws,
            "found": self._found,
            "open": [list(slot) for slot in self._open],
        }

    @property
    def at_end(self) -> bool:
        return not self._open

    @property
    def units_read(self) -> int:
        return self.passes * len(self._share) + self._next - len(self._open)

    @property
    def is_empty(self) -> bool:
        return self.at_end and not self._found

    def start_again(self) -> bool:
        """Begin the next pass, unless this interleaver has no records at all."""
        if self._found:
            self._begin_pass(self.passes + 1)
            self._next = 0
            self._fill()
        return self._found

    def take(self, count: int, size: int, draw: tuple[int, int]) -> Iterator[tuple[int, Block]]:
        """Blocks with their file's index, until `count` records, `size` bytes or the end of the pass.

        `draw` limits the records and the bytes that come from one unit at a time.
        """
        while count > 0 and size > 0 and self._open:
            slot = self._pick()
            unit = slot[0]
            reader = self._reader(unit, slot[1])
            for block in reader.take(min(count, draw[0]), min(size, draw[1])):
                count -= len(block)
                size -= int(block.sizes.sum())
                self._found = True
                yield self._source.file_of(unit), block
            if (place := reader.place) is not None:
                slot[1] = place
            else:
                self._readers.pop(unit).close()
                self._open.remove(slot)
                self._fill()

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _begin_pass(self, passes: int) -> None:
        if passes == 0 or self._seed is None:
            self._order = self._share
        elif passes != self.passes:
            order = permutation(derive_seed(self._seed, passes), len(self._share))
            self._order = [self._share[index] for index in order]
        self.passes = passes

    def _fill(self) -> None:
        fresh = self._order[self._next : self._next + self._width - len(self._open)]
        self._open += [[unit, 0] for unit in fresh]
        self._next += len(fresh)
        self._bounds = list(accumulate(self._source.size_of(unit) for unit, _ in self._open))

    def _pick(self) -> list[int]:
        self._draws += 1
        point = (self._draws * _GOLDEN % 2**64) * self._bounds[-1] >> 64
        return self._open[bisect_right(self._bounds, point)]

    def _reader(self, unit: int, place: int) -> UnitReader:
        reader = self._readers.get(unit)
        if reader is not None and reader.place is not None and reader.place <= place:
            reader.skip_to(place)
            return reader
        if reader is not None:
            reader.close()
        reader = self._readers[unit] = UnitReader(self._source.read(unit, place))
        return reader
