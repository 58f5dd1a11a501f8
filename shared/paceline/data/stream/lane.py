"""The one lane of endless data. A chunk is a step's records, in the order of their arrival.

A state has the source's `position`, the count of `records` so far, and when the last one `arrived`. To be
read from, it also says `until` which count. A chunk ends sooner once its first record has waited for
`stream_delay`, unless the state `is_fixed`; only then is reading pure.
"""

import time
from collections.abc import Iterator

import numpy as np

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.formats.user_source import names_user_source
from paceline.data.kinds import kind_of
from paceline.data.order.shuffle import derive_seed
from paceline.data.record_counts import RecordCounts
from paceline.data.records import Bad
from paceline.data.stream.base import EndlessSource, Polled
from paceline.wire.cursor import LaneState

_DELAY_SECONDS = 1.0


def open_endless(config: DataConfig) -> EndlessSource:
    from paceline.data.stream.growing_folder import GrowingFolder
    from paceline.data.stream.polled_source import PolledSource
    from paceline.data.stream.redis_stream import RedisStream

    kind, source = kind_of(config), config.sources("train")[0]
    if config.stream:
        return RedisStream(kind, kind.query(source))
    return (PolledSource if names_user_source(source, "train") else GrowingFolder)(kind, kind.query(source))


class StreamLane:
    """It has the methods of `Lanes`."""

    def __init__(self, config: DataConfig, seed: int, listing: Json) -> None:
        self._config, self._seed, self.listing = config, seed, listing
        self._source = open_endless(config)

    def read(self, epoch: int, lane: int, state: LaneState) -> tuple[Chunk, LaneState]:
        reading = self.reading(state)
        while isinstance(result := next(reading), float):
            time.sleep(result)
        return result

    def reading(self, state: LaneState) -> Iterator[float | tuple[Chunk, LaneState]]:
        """How long to wait before asking again, until the chunk and the state after it are there."""
        first, position = state.get("records", 0), state.get("position", self.listing["start"])
        until, parts, due = state.get("until", first + self._config.batch_size), list[Polled](), None
        while (count := first + sum(each.taken for each in parts)) < until:
            if polled := self._source.poll(position, until - count):
                parts, position = [*parts, polled], polled.position
                due = due or time.monotonic() + (self._config.stream_delay or _DELAY_SECONDS)
                if count + polled.taken == until:
                    continue
            if due and not state.get("is_fixed") and time.monotonic() >= due:
                break
            if not polled:
                yield self._source.poll_seconds
        count = first + sum(each.taken for each in parts)
        yield (
            self._assemble(parts, first),
            {"position": position, "records": count, "arrived": parts[-1].time},
        )

    def first_epoch(self) -> Iterator[tuple[Chunk, bool]]:
        """The records that are there now."""
        position, count = self.listing["start"], 0
        self._source.poll(position, 1)  # A folder's files count once they have been seen twice.
        time.sleep(2 * self._source.poll_seconds)
        polled = self._source.poll(position, most := kind_of(self._config).chunk_records)
        while polled:
            chunk, count = self._assemble([polled], count), count + polled.taken
            polled = self._source.poll(polled.position, most)
            yield chunk, not polled

    def close(self) -> None:
        self._source.close()

    def _assemble(self, parts: list[Polled], first: int) -> Chunk:
        origins = list({each.file.path: each.file.origin for each in parts}.values())
        places = np.array(
            [
                (origins.index(each.file.origin), place, 1)
                for each in parts
                for place in each.block.places.tolist()
            ],
            np.int64,
        ).reshape(-1, 3)
        records = [record for each in parts for record in each.block.records]
        bad = {index: record.reason for index, record in enumerate(records) if type(record) is Bad}
        seed, pin = (
            derive_seed(self._seed, "chunk", first),
            self.listing["pin"] and self.listing["pin"]["digest"],
        )
        counts = RecordCounts(len(records)) + Chunk(records, seed, origins, places).count_bad(
            bad, self._config.cache_dir
        )
        good = [record for record in records if type(record) is not Bad]
        return Chunk(good, seed, origins, np.delete(places, list(bad), axis=0), counts, pin)
