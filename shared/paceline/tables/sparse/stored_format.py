"""A sparse table in a shard's file: raw rows, by partition, so that any number of shards can load it.

Each partition is a tensor of bytes named `tables/NAME/PARTITION`. A checkpoint has its slots `rows` and
`candidates`, in their accessors' layouts. `row_changes` has those of a base or a delta.
"""

import sys
from typing import Any

import numpy as np

from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.wire.row_layout import TableRows

ROWS, CANDIDATES, SERVED, DELETED, REPLACED = "rows", "candidates", "served", "deleted", "replaced"


def served_dtype(dim: int) -> np.dtype[Any]:
    return np.dtype([("key", "<u8"), ("shows", "<f4"), ("clicks", "<f4"), ("weights", "<f4", (dim,))])


def as_served(rows: TableRows) -> TableRows:
    """A copy of whole rows, with only the fields that serving needs."""
    dtype = served_dtype(rows["weights"].shape[1])
    served: TableRows = rows[list(dtype.names or ())].astype(dtype)
    return served


def tensor_name(table: str, partition: int) -> str:
    return f"tables/{table}/{partition}"


def to_values(table: str, partition: int, slot: str, rows: TableRows) -> Values:
    return Values(tensor_name(table, partition), slot, "uint8", 0, rows.view(np.uint8).data)


def read_partition(
    reader: CheckpointReader, table: str, partition: int, slot: str, dtype: np.dtype[Any]
) -> TableRows:
    """Read-only rows, in no set order."""
    pieces = [each.data for each in reader.read(tensor_name(table, partition), 0, sys.maxsize, slot)]
    return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), dtype)
