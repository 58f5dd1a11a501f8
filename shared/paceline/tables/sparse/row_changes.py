"""A shard's part of a job's delta: the tensor `tables/NAME/INDEX`, with up to three slots.

A reader empties the partitions in `replaced`, removes the keys in `deleted`, and sets the rows in `served`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.tables.sparse.keys import Keys
from paceline.tables.sparse.stored_format import (
    DELETED,
    SERVED,
    as_served,
    read_partition,
    served_dtype,
    to_values,
)
from paceline.wire.row_layout import TableRows

if TYPE_CHECKING:
    from paceline.tables.sparse.table import SparseTable

_REPLACED = "replaced"


class RowChanges(NamedTuple):
    replaced: NDArray[np.uint8]
    deleted: Keys
    served: TableRows


def changed_rows(table: "SparseTable", keys: Keys | None) -> Iterator[Values]:
    """With no `keys`, all rows."""
    store, index = table.store, table.partitions.start
    if keys is None:
        yield to_values(table.name, index, _REPLACED, np.array(table.partitions, np.uint8))
        yield to_values(table.name, index, SERVED, as_served(store.rows))
    else:
        numbers = store.find(keys)
        yield to_values(table.name, index, DELETED, keys[numbers < 0])
        yield to_values(table.name, index, SERVED, as_served(store.copy(numbers[numbers >= 0])))


def read_changes(reader: CheckpointReader, table: str, dim: int, shards: int) -> RowChanges:
    dtypes: dict[str, np.dtype[Any]] = {
        _REPLACED: np.dtype("u1"),
        DELETED: np.dtype("<u8"),
        SERVED: served_dtype(dim),
    }
    return RowChanges._make(
        np.concatenate([read_partition(reader, table, index, slot, dtype) for index in range(shards)])
        for slot, dtype in dtypes.items()
    )
