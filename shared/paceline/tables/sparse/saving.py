"""Between a table in memory and its stored form, a partition at a time.

What is yielded is a copy, but the table must stand still until the last has been taken.
"""

from collections.abc import Iterator

import numpy as np

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.tables.sparse.row_changes import read_changes
from paceline.tables.sparse.stored_format import CANDIDATES, ROWS, read_partition, to_values
from paceline.tables.sparse.table import SparseTable
from paceline.wire.row_layout import CANDIDATE, Accessor, TableRows


def checkpoint(table: SparseTable) -> Iterator[Values]:
    for partition in table.partitions:
        for slot, store in {ROWS: table.store, CANDIDATES: table.candidates}.items():
            if store and store.counts[partition]:
                yield to_values(table.name, partition, slot, store.copy(store.numbers_in(partition)))


def restore(table: SparseTable, reader: CheckpointReader, stored_as: Accessor) -> None:
    """Fill an empty table of the same `dim`. Rows that another rule wrote lose that rule's state."""
    for partition in table.partitions:
        rows = read_partition(reader, table.name, partition, ROWS, stored_as.dtype)
        candidates = read_partition(reader, table.name, partition, CANDIDATES, CANDIDATE.dtype)
        is_same = (stored_as.rule, stored_as.slots) == (table.accessor.rule, table.accessor.slots)
        table.add_rows(table.accessor.converted(rows) if is_same else _without_state(table, rows), candidates)
        table.evict()


def replay(table: SparseTable, reader: CheckpointReader) -> None:
    """Apply a saved base to an empty table, or the next delta. Last, call `table.deltas.start_from`."""
    for partition in table.partitions:
        changes = read_changes(reader, table.name, table.config.dim, [partition])
        table.remove(changes.deleted)
        table.remove(changes.served["key"].copy())
        table.add_rows(_without_state(table, changes.served), np.empty(0, CANDIDATE.dtype))


def _without_state(table: SparseTable, stored: TableRows) -> TableRows:
    rows = np.zeros(len(stored), table.accessor.dtype)
    for field in {"key", "shows", "clicks", "unseen", "weights"} & set(stored.dtype.names or ()):
        rows[field] = stored[field]
    if first := table.config.initial_accumulator_value:
        rows["sum"] = first
    return rows
