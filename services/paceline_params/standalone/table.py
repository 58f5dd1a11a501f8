"""A shard's part of one table, of either kind. numba and torch are imported once one needs them."""

from collections.abc import Iterator
from typing import Protocol

from paceline.checkpoint.shard_file import Values
from paceline.tables.sparse.rule import Rules
from paceline.transport.rpc_server import Reply
from paceline.transport.shared_window import Room
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import ShardSlot
from paceline.wire.messages.table_calls import Definition, SaveMode, TableCall
from paceline.wire.row_layout import Accessor


class TablePart(Protocol):
    accessor: Accessor | None

    def serve(self, call: TableCall, payload: memoryview, room: Room, lr_factor: float) -> Reply:
        """`lr_factor` is that of the table's schedule."""

    def state(self, mode: SaveMode, threshold: float) -> Iterator[Values]:
        """What a save writes, piece by piece. The table must stand still until the last is taken."""

    def confirm(self) -> None:
        """The base or delta that was last written has been committed."""

    def fill(self, mode: SaveMode, saves: list[Stored]) -> None:
        """Load an empty table from a checkpoint, or from a base and its deltas."""

    def forget(self, line: str) -> None: ...


def build(definition: Definition, seat: ShardSlot, rules: Rules) -> TablePart:
    if definition.sparse:
        from paceline_params.standalone.sparse import SparseContents

        return SparseContents(definition.name, definition.sparse, seat, rules)
    from paceline_params.standalone.dense import DenseContents

    assert definition.dense
    return DenseContents(definition.name, definition.dense, seat)
