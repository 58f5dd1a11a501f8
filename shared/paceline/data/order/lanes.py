"""Lanes: `read(epoch, lane, state) -> (chunk, next state)`, a pure function of the listing and the seed.

Each epoch permutes every source's units and deals them out to the lanes. A lane's state is `{}` at the
start of an epoch and None at its end. In between it is small: which units are open, and at what place.

In a mix, records are drawn from the sources by weight. A training source that runs out starts again, and
the lane ends once each has been through its units. Other splits hold every record once.
A mix by tokens instead has a lane for each source, whose epochs are that source's passes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import LANE_WIDTH, is_mixed_by_tokens, open_sources
from paceline.data.order.interleaving import Interleaver
from paceline.data.order.shuffle import derive_seed, permutation
from paceline.data.record_counts import ONE_PASS, RecordCounts, count_other_encoding
from paceline.data.records import NOT_UTF8, Bad, Block
from paceline.data.stream.lane import StreamLane
from paceline.wire.cursor import LaneState

_DRAWS_PER_CHUNK = 2 * LANE_WIDTH
_LARGEST_WINDOW_BYTES = 64 << 20


@dataclass
class _ChunkParts:
    """The blocks of a chunk so far, each with its (source, file, 1 if read for the first time)."""

    is_first_epoch: bool
    blocks: list[Block] = field(default_factory=list)
    tags: list[tuple[int, int, int]] = field(default_factory=list)
    count: int = 0
    size: int = 0

    def add(self, block: Block, tag: tuple[int, int, int]) -> None:
        self.blocks.append(block)
        self.tags.append(tag)
        self.count += len(block)
        self.size += int(block.sizes.sum())


class Lanes:
    """Keeps the units of the lanes that it has read open, so that reading on is cheap. Not thread-safe."""

    def __init__(self, config: DataConfig, seed: int, listing: Json) -> None:
        kind, self.sources = kind_of(config), open_sources(config, listing)
        self._config, self._seed, self.listing = config, seed, listing
        total = sum(source["weight"] for source in listing["sources"])
        self._weights = [source["weight"] / total for source in listing["sources"]]
        self._has_own_lanes = is_mixed_by_tokens(config, listing["split"])
        self._cycles = len(self.sources) > 1 and listing["split"] == "train" and not self._has_own_lanes
        self._names = [each["name"] for each in listing["sources"] if self._cycles or self._has_own_lanes]
        """Of the sources whose shares are counted."""
        self._most_records = config.buffer_size or kind.chunk_records
        self._most_bytes = max(kind.chunk_bytes, _LARGEST_WINDOW_BYTES if config.buffer_size else 0)
        self._draw = (-(-self._most_records // _DRAWS_PER_CHUNK), kind.chunk_bytes // _DRAWS_PER_CHUNK)
        self._interleavers: dict[int, tuple[int, list[Interleaver]]] = {}

    def read(self, epoch: int, lane: int, state: LaneState) -> tuple[Chunk, LaneState | None]:
        if lane >= self.listing["lanes"]:
            raise InputError(f"there is no lane {lane}; the data has {self.listing['lanes']}, from 0")
        interleavers = self._interleavers_of(epoch, lane)
        for index, interleaver in enumerate(interleavers):
            interleaver.restore(state["strands"][index] if state.get("strands") else None)
        gathered, units_before = (
            _ChunkParts(is_first_epoch=epoch == 0),
            [each.units_read for each in interleavers],
        )
        try:
            clock = self._gather(interleavers, state.get("clock", 0), gathered)
        except BaseException:
            self.close()  # A reader that has raised would seem to have reached its end.
            raise
        number = state.get("chunks", 0)
        chunk = self._assemble(gathered, derive_seed(self._seed, "chunk", epoch, lane, number))
        passes = {
            f"passes:{name}": (interleaver.units_read - before) * ONE_PASS // max(len(source), 1)
            for name, source, interleaver, before in zip(
                self._names, self.sources, interleavers, units_before, strict=False
            )
        }
        chunk = replace(chunk, counts=chunk.counts + RecordCounts(counts=passes))
        if _finished(interleavers):
            self._close_lane(lane)
            return chunk, None
        states = [interleaver.state() for interleaver in interleavers]
        return chunk, {"chunks": number + 1, "clock": clock, "strands": states}

    def first_epoch(self) -> Iterator[tuple[Chunk, bool]]:
        """The chunks in their order, each with whether it is the last."""
        states: dict[int, LaneState] = {lane: {} for lane in range(self.listing["lanes"])}
        while states:
            lane = next(iter(states))
            chunk, after = self.read(0, lane, states.pop(lane))
            if after is not None:
                states[lane] = after
            yield chunk, not states

    def close(self) -> None:
        for lane in list(self._interleavers):
            self._close_lane(lane)

    def _close_lane(self, lane: int) -> None:
        for interleaver in self._interleavers.pop(lane, (0, []))[1]:
            interleaver.close()

    def _interleavers_of(self, epoch: int, lane: int) -> list[Interleaver]:
        if lane not in self._interleavers or self._interleavers[lane][0] != epoch:
            self._close_lane(lane)
            interleavers = [self._assign_units(epoch, lane, index) for index in range(len(self.sources))]
            self._interleavers[lane] = epoch, interleavers
        return self._interleavers[lane][1]

    def _assign_units(self, epoch: int, lane: int, index: int) -> Interleaver:
        source = self.sources[index]
        if self._has_own_lanes and index != lane:
            return Interleaver(source, [], None, 1)
        if self._config.shuffle is not True:
            return Interleaver(source, list(range(len(source))), None, 1)
        seed = derive_seed(self._seed, "units", epoch, index)
        if self._has_own_lanes:
            return Interleaver(source, permutation(seed, len(source)).tolist(), None, LANE_WIDTH)
        share = permutation(seed, len(source))[lane :: self.listing["lanes"]]
        width = min(max(2 * LANE_WIDTH // len(self.sources), 2), LANE_WIDTH)  # Each open unit takes memory.
        return Interleaver(source, share.tolist(), derive_seed(seed, lane), width)

    def _gather(self, interleavers: list[Interleaver], clock: int, gathered: _ChunkParts) -> int:
        """Fill a chunk. By the time `clock`, a mix's source has given `clock * weight` records."""
        while not _finished(interleavers):
            room, room_bytes = self._most_records - gathered.count, self._most_bytes - gathered.size
            if room <= 0 or room_bytes <= 0:
                break
            if self._cycles:
                # Short rounds, so that a chunk, and the epoch, end close to where they should.
                step = min(gathered.count // 16 + 1, room)
                counts = [int((clock + step) * w + 0.5) - int(clock * w + 0.5) for w in self._weights]
                size, clock = _LARGEST_WINDOW_BYTES, clock + step
            else:
                live = sum(not interleaver.at_end for interleaver in interleavers)
                counts, size = [-(-room // live)] * len(interleavers), -(-room_bytes // live)
            for index, count in enumerate(counts):
                self._draw_from(interleavers, index, count, size, gathered)
        return clock

    def _draw_from(
        self, interleavers: list[Interleaver], index: int, count: int, size: int, into: _ChunkParts
    ) -> None:
        interleaver, most_count, most_size = interleavers[index], into.count + count, into.size + size
        while into.count < most_count and into.size < most_size:
            if interleaver.at_end and not self._start_again(interleavers, index):
                return
            for file, block in interleaver.take(most_count - into.count, most_size - into.size, self._draw):
                into.add(block, (index, file, int(into.is_first_epoch and interleaver.passes == 0)))

    def _start_again(self, interleavers: list[Interleaver], index: int) -> bool:
        if not self._cycles:
            return False
        if interleavers[index].is_empty and self.listing["lanes"] == 1:
            name = self.listing["sources"][index]["name"]
            raise InputError(f"the mix's source {name} has no records; check its files and min_length")
        return not _finished(interleavers) and interleavers[index].start_again()

    def _assemble(self, gathered: _ChunkParts, seed: int) -> Chunk:
        pin = self.listing["pin"] and self.listing["pin"]["digest"]
        if not gathered.blocks:
            return Chunk([], seed, pin=pin)
        records = [record for block in gathered.blocks for record in block.records]
        files = {file: index for index, file in enumerate(sorted({tag[:2] for tag in gathered.tags}))}
        tags = np.array([(files[tag[:2]], 0, tag[2], tag[0]) for tag in gathered.tags], np.int64)
        tags = np.repeat(tags, [len(block) for block in gathered.blocks], axis=0)
        tags[:, 1] = np.concatenate([block.places for block in gathered.blocks])
        origins = [self.sources[source].files[file].origin for source, file in files]
        whole = Chunk(records, seed, origins, tags[:, :3], pin=pin)

        bad = {index: record.reason for index, record in enumerate(records) if type(record) is Bad}
        order = np.delete(np.arange(len(records)), list(bad))
        if self._config.shuffle:
            # From file order, so that data that fits in one chunk is shuffled alike however it was saved.
            order = order[np.lexsort((tags[order, 1], tags[order, 0]))]
            order = order[permutation(seed, len(order))]
        counts = RecordCounts(int(tags[:, 2].sum()), counts=self._mix_counts(tags[order, 3]))
        counts += whole.count_bad(bad, self._config.cache_dir)
        for file in {tags[index, 0] for index in bad if records[index] is NOT_UTF8 and tags[index, 2]}:
            counts += count_other_encoding([records[index] for index in np.flatnonzero(tags[:, 0] == file)])
        records = [records[index] for index in order.tolist()]
        return Chunk(
            records,
            seed,
            origins,
            tags[order, :3],
            counts,
            pin,
            [self._names[source] for source, _ in files if self._names],
        )

    def _mix_counts(self, sources: NDArray[np.int64]) -> dict[str, int]:
        counts = np.bincount(sources, minlength=len(self.sources)).tolist()
        return {f"mix:{name}": counts[at] for at, name in enumerate(self._names)}


AnyLanes = Lanes | StreamLane


def open_lanes(config: DataConfig, seed: int, listing: Json) -> AnyLanes:
    return (StreamLane if "start" in listing else Lanes)(config, seed, listing)


def _finished(interleavers: list[Interleaver]) -> bool:
    return all(interleaver.passes or interleaver.at_end for interleaver in interleavers)
