"""What a job's shard holds, for the dashboard and /metrics."""

from collections.abc import Iterator

from paceline.wire.messages.members import TableShare
from paceline_params.job.shard import Shard


def shares_of(shard: Shard) -> Iterator[TableShare]:
    """It only reads counts, and so need not wait for the shard's thread."""
    seat, dense, sparse = shard.seat, shard.table, shard.sparse
    if not seat:
        return
    if dense and dense.part.size:
        elements = sum(piece.stop - piece.start for piece in dense.part.pieces)
        yield TableShare(name=None, shard=seat.index, rows=elements, bytes=dense.part.size)
    for name, table in sparse.by_name.items():
        yield TableShare(name=name, shard=seat.index, rows=table.store.count, bytes=table.bytes)
