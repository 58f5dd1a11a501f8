"""A table's part of a base or a delta, in a job or standalone: tensors `tables/NAME/N`, with three slots.

A reader empties the partitions in `replaced`, removes the keys in `deleted`, and sets the rows in `served`.
In a save N is a partition, so that any number of shards can load it. In a job's delta, which is written often
and read whole, N is a shard.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.config.table import PARTITIONS
from paceline.tables.sparse.keys import Keys, split
from paceline.tables.sparse.stored_format import (
    DELETED,
    REPLACED,
    SERVED,
    as_served,
    read_partition,
    served_dtype,
    to_values,
)
from paceline.wire.row_layout import TableRows

if TYPE_CHECKING:
    from paceline.tables.sparse.table import SparseTable


class RowChanges(NamedTuple):
    replaced: NDArray[np.uint8]
    deleted: Keys
    served: TableRows


def by_partition(table: "SparseTable", version: str, threshold: float, *, whole: bool) -> Iterator[Values]:
    """A base if `whole`, and else a delta. Once it is safely written, call `table.deltas.confirm`."""
    deleted, rows = table.deltas.stage(version, threshold, whole=whole)
    deleted_in, rows_in = split(deleted, PARTITIONS), split(table.store.rows["key"][rows], PARTITIONS)
    for partition in table.partitions:
        own = table.store.copy(rows[rows_in[partition]])
        yield from _slots(table.name, partition, deleted[deleted_in[partition]], own)


def by_shard(table: "SparseTable", version: str, since: str) -> Iterator[Values]:
    """A delta from the version `since` or, if the table does not know that, all rows."""
    table.deltas.confirm(since)
    shard = table.partitions.start
    if whole := table.deltas.base is None:
        yield to_values(table.name, shard, REPLACED, np.array(table.partitions, np.uint8))
    deleted, rows = table.deltas.stage(version, None, whole=whole)
    yield from _slots(table.name, shard, deleted, table.store.rows if whole else table.store.copy(rows))


def read_changes(reader: CheckpointReader, table: str, dim: int, tensors: Iterable[int]) -> RowChanges:
    dtypes: dict[str, np.dtype[Any]] = {
        REPLACED: np.dtype("u1"),
        DELETED: np.dtype("<u8"),
        SERVED: served_dtype(dim),
    }
    found = [[read_partition(reader, table, each, *slot) for slot in dtypes.items()] for each in tensors]
    return RowChanges._make(map(np.concatenate, zip(*found, strict=True)))


def _slots(table: str, tensor: int, deleted: Keys, rows: TableRows) -> Iterator[Values]:
    yield to_values(table, tensor, DELETED, deleted)
    yield to_values(table, tensor, SERVED, as_served(rows))
