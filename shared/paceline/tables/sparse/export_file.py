"""A table as a safetensors file, streamed a partition at a time, from a checkpoint or from running shards.

It has `keys` in int64 and `weights` in float32. A delta has only the rows that differ from an earlier
table's, and `deleted` for the keys that are gone. Rows come by partition and then by key, so equal tables
give equal bytes.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from paceline.base.errors import InputError
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.checkpoint.weights_file import safetensors_header
from paceline.config.table import PARTITIONS
from paceline.storage.folder import open_folder
from paceline.tables.sparse.keys import Floats, Keys
from paceline.tables.sparse.stored_format import ROWS, read_partition
from paceline.wire.messages.model import Stored

TABLE_FORMAT = "1"

Columns = dict[str, NDArray[Any]]
"""Some consecutive rows of each of a file's tensors."""


class StoredTable:
    def __init__(self, stored: Stored, name: str) -> None:
        self.name, self.accessor = name, stored.accessors[name]
        self._reader = CheckpointReader(stored)

    def partitions(self) -> Iterator[Columns]:
        for number in range(PARTITIONS):
            rows = read_partition(self._reader, self.name, number, ROWS, self.accessor.dtype)
            order = np.argsort(rows["key"])
            yield {
                "keys": rows["key"][order].view(np.int64),
                "weights": rows["weights"][order].astype(np.float32, copy=False),
            }

    def whole(self) -> tuple[Keys, Floats]:
        keys, weights = map(np.concatenate, zip(*(each.values() for each in self.partitions()), strict=True))
        return keys.view(np.uint64), weights


def table_file(name: str) -> str:
    return f"tables/{name}.safetensors"


def read_table_file(location: str) -> tuple[Keys, Floats]:
    folder, _, name = location.rpartition("/")
    if (raw := open_folder(folder).read(name)) is None:
        raise InputError(f"there is no {location}")
    try:
        tensors = safetensors.numpy.load(raw)
    except safetensors.SafetensorError as error:
        raise InputError(f"{location} is damaged: {error}") from None
    if tensors.keys() != {"keys", "weights"}:
        raise InputError(f"{location} is not a whole table; it may be a delta")
    keys, weights = tensors["keys"], tensors["weights"]
    if keys.dtype not in (np.int64, np.uint64) or weights.ndim != 2 or keys.shape != weights.shape[:1]:
        raise InputError(f"{location} should have int64 keys, and a row of weights for each")
    return keys.view(np.uint64), weights.astype(np.float32, copy=False)


def table_contents(table: StoredTable, since: StoredTable | None = None, **metadata: str) -> Iterator[bytes]:
    if since:
        return safetensors_contents(lambda: map(_delta, table.partitions(), since.partitions()), **metadata)
    return safetensors_contents(table.partitions, **metadata)


def safetensors_contents(parts: Callable[[], Iterable[Columns]], /, **metadata: str) -> Iterator[bytes]:
    """The header needs the sizes, and each tensor must be whole, so `parts` is called more than once."""
    rows: Counter[str] = Counter()
    for columns in parts():
        rows.update({name: len(column) for name, column in columns.items()})
    tensors = {name: (column.dtype.name, (rows[name], *column.shape[1:])) for name, column in columns.items()}
    yield safetensors_header(tensors, paceline_table=TABLE_FORMAT, **metadata)
    for name in tensors:
        yield from (columns[name].tobytes() for columns in parts())


def _delta(now: Columns, before: Columns) -> Columns:
    keys, weights = now["keys"], now["weights"]
    _, here, there = np.intersect1d(keys, before["keys"], assume_unique=True, return_indices=True)
    is_new = np.ones(len(keys), bool)
    is_new[here] = (weights[here].view(np.uint32) != before["weights"][there].view(np.uint32)).any(axis=1)
    return {"keys": keys[is_new], "deleted": np.delete(before["keys"], there), "weights": weights[is_new]}
