"""A chunk: the raw records that are shuffled together, encoded together and packed together."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from paceline.data.line_numbers import Origin
from paceline.data.record_counts import FAULTS_KEPT, RecordCounts, count_bad
from paceline.data.rows import pack_array, unpack_array


@dataclass(frozen=True)
class Chunk:
    records: list[Any]
    """In their final order."""
    seed: int = 0
    """For whatever the encoder draws at random. It is new for each chunk of each epoch."""
    files: list[Origin] = field(default_factory=list)
    places: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    """For each record: its index in `files`, its place there, and 1 if this is its first reading."""
    counts: RecordCounts = field(default_factory=RecordCounts)
    pin: str | None = None
    """The listing's digest of what the encoder depends on, such as a vocabulary."""
    sources: list[str] = field(default_factory=list)
    """In a mix for training, the name of each file's source."""

    def count_tokens(self, records: Iterable[int], tokens: NDArray[np.int64]) -> RecordCounts:
        """By source, of the records with these indices."""
        counts = Counter[str]()
        if self.sources and len(tokens):
            by_file = np.bincount(self.places[list(records), 0], tokens, len(self.sources))
            for source, count in zip(self.sources, by_file, strict=True):
                counts[f"tokens:{source}"] += int(count)
        return RecordCounts(counts=dict(counts))

    def count_bad(self, reasons: Mapping[int, str], cache_dir: str | None = None) -> RecordCounts:
        """The counts of the records, by index, that turned out bad."""
        if not self.files:
            faults = [{"file": "a chunk", "item": i + 1, "reason": reason} for i, reason in reasons.items()]
            return RecordCounts(skipped=len(faults), faults=faults[:FAULTS_KEPT])
        fresh = sorted((self.places[i, :2].tolist(), why) for i, why in reasons.items() if self.places[i, 2])
        return count_bad([(self.files[file], place, why) for (file, place), why in fresh], cache_dir)

    def pack(self) -> bytes:
        fields = {
            "records": self.records,
            "seed": self.seed,
            "files": self.files,
            "pin": self.pin,
            "sources": self.sources,
        }
        return msgpack.packb(fields | {"places": pack_array(self.places), "tally": self.counts.to_json()})

    @staticmethod
    def unpack(data: bytes) -> "Chunk":
        fields: Any = msgpack.unpackb(data)
        files, places = [Origin(*file) for file in fields.pop("files")], unpack_array(fields.pop("places"))
        return Chunk(files=files, places=places, counts=RecordCounts(**fields.pop("tally")), **fields)
