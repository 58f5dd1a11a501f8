"""A checkpoint's sparse table as a safetensors file, streamed a partition at a time.

It has `keys` in int64 and `weights` in float32. A delta has only the rows that differ from an earlier
table's, and `deleted` for the keys that are gone. Rows come by partition and then by key, so equal tables
give equal bytes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paceline.checkpoint.shard_file import CheckpointReader
from paceline.checkpoint.weights_file import safetensors_header
from paceline.config.table import PARTITIONS
from paceline.tables.sparse.keys import Floats, Keys
from paceline.tables.sparse.stored_format import ROWS, read_partition
from paceline.wire.messages.model import Stored

TABLE_FORMAT = "1"


class Excerpt(NamedTuple):
    keys: Keys
    deleted: Keys
    weights: Floats


class StoredTable:
    def __init__(self, stored: Stored, name: str) -> None:
        self.name, self.accessor = name, stored.accessors[name]
        self._reader = CheckpointReader(stored)

    def partition(self, number: int) -> Excerpt:
        rows = read_partition(self._reader, self.name, number, ROWS, self.accessor.dtype)
        order = np.argsort(rows["key"])
        return Excerpt(rows["key"][order], np.empty(0, np.uint64), rows["weights"][order])

    def whole(self) -> tuple[Keys, Floats]:
        keys, _, weights = map(np.concatenate, zip(*map(self.partition, range(PARTITIONS)), strict=True))
        return keys, weights


def table_file(name: str) -> str:
    return f"tables/{name}.safetensors"


def table_contents(table: StoredTable, since: StoredTable | None = None, **metadata: str) -> Iterator[bytes]:
    """The header needs the sizes, and each tensor must be whole, so the checkpoint is read more than once."""

    def excerpts() -> Iterator[Excerpt]:
        for number in range(PARTITIONS):
            now = table.partition(number)
            yield _difference(now, since.partition(number)) if since else now

    rows, deleted = map(sum, zip(*((len(each.keys), len(each.deleted)) for each in excerpts()), strict=True))
    tensors = {
        "keys": ("int64", (rows,)),
        **({"deleted": ("int64", (deleted,))} if since else {}),
        "weights": ("float32", (rows, table.accessor.dim)),
    }
    yield safetensors_header(tensors, paceline_table=TABLE_FORMAT, **metadata)
    for name in tensors:
        yield from (getattr(each, name).tobytes() for each in excerpts())


def _difference(now: Excerpt, before: Excerpt) -> Excerpt:
    _, here, there = np.intersect1d(now.keys, before.keys, assume_unique=True, return_indices=True)
    is_news = np.ones(len(now.keys), bool)
    is_news[here] = (now.weights[here].view(np.uint32) != before.weights[there].view(np.uint32)).any(axis=1)
    return Excerpt(now.keys[is_news], np.delete(before.keys, there), now.weights[is_news])
