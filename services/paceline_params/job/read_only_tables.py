"""A job's sparse tables as a `ParamClient` sees them: to be read between steps, and never changed."""

from paceline.base.errors import InputError, JobError
from paceline.transport.direct_connection import NOTHING
from paceline.transport.rpc_server import Reply
from paceline.transport.shared_window import Room
from paceline.wire.messages.calls import Call, Goodbye, SeatHeld
from paceline.wire.messages.table_calls import (
    Definition,
    Listed,
    ListTables,
    MeasureTable,
    PullSparse,
    ReadPartition,
    StartProfiler,
    StopProfiler,
    TablesListed,
)
from paceline_params.job.shard_thread import ShardThread
from paceline_params.sparse_reads import DONE, read


class ReadOnlyTables:
    def __init__(self, worker: ShardThread) -> None:
        self._worker = worker
        self._shard = worker.shard

    def seat(self) -> SeatHeld:
        return SeatHeld(endpoint=self._shard.endpoint, seat=self._shard.seat, in_job=True)

    def is_brief(self, call: Call) -> bool:
        return False  # The tables belong to the worker's thread.

    async def carry_out(self, call: Call, payload: memoryview, room: Room) -> Reply:
        match call:
            case StartProfiler():
                self._worker.profiler.start()
            case StopProfiler():
                return self._worker.profiler.stop(), NOTHING
            case ListTables() | MeasureTable() | ReadPartition() | PullSparse(training=False):
                return await self._worker.timed(self._read, call, payload, room)
            case _ if not isinstance(call, Goodbye):
                raise InputError("these tables belong to a job, and only its own steps may change them")
        return DONE

    def _read(
        self, call: ListTables | MeasureTable | ReadPartition | PullSparse, payload: memoryview, room: Room
    ) -> Reply:
        seat, tables = self._shard.seat, self._shard.sparse.by_name
        if not seat or (seat.index, seat.count) != (call.shard, call.shards):
            raise JobError("the job has just given this shard another seat; ask again")
        if isinstance(call, ListTables):
            listed = {
                name: Listed(definition=Definition(name=name, sparse=table.config), accessor=table.accessor)
                for name, table in tables.items()
            }
            return TablesListed(tables=listed), NOTHING
        if call.table not in tables:
            raise InputError(f"the job has no table {call.table!r}")
        return read(tables[call.table], call, payload, room)
