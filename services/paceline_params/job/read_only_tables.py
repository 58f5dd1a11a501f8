"""Answers a `ParamClient`'s calls on a job's sparse tables, which it may read but never change."""

from paceline.base.errors import InputError, JobError
from paceline.transport.payloads import DONE, NO_PAYLOAD, Allocator, Reply
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Call, Goodbye, SeatHeld
from paceline.wire.messages.table_calls import TableDefinition, TableListing
from paceline_params.job.shard_thread import ShardThread


class ReadOnlyTables:
    def __init__(self, thread: ShardThread) -> None:
        self._thread, self._shard = thread, thread.shard

    def identity(self) -> SeatHeld:
        return SeatHeld(endpoint=self._shard.endpoint, seat=self._shard.held_slot, in_job=True)

    def is_quick(self, call: Call) -> bool:
        return False  # The tables belong to the shard's thread.

    async def handle(self, call: Call, payload: memoryview, allocate: Allocator) -> Reply:
        match call:
            case calls.StartProfiler() | calls.StopProfiler():
                return self._thread.start_or_stop_profiler(call)
            case calls.ListTables() | calls.MeasureTable() | calls.ReadPartition():
                return await self._thread.run_timed(self._read, call, payload, allocate)
            case calls.PullSparse(training=False):
                return await self._thread.run_timed(self._read, call, payload, allocate)
            case Goodbye():
                return DONE
        raise InputError("these tables belong to a job, and only its own steps may change them")

    def _read(self, call: Call, payload: memoryview, allocate: Allocator) -> Reply:
        slot, tables = self._shard.held_slot, self._shard.sparse.by_name
        if not slot or (slot.index, slot.count) != (call.shard, call.shards):
            raise JobError("the job has just assigned this process another shard; ask again")
        if not isinstance(call, calls.TableCall):
            listings = {
                name: TableListing(
                    definition=TableDefinition(name=name, sparse=table.config), accessor=table.accessor
                )
                for name, table in tables.items()
            }
            return calls.TablesListed(tables=listings), NO_PAYLOAD
        if call.table not in tables:
            raise InputError(f"the job has no table {call.table!r}")
        return tables[call.table].serve(call, payload, allocate, 1.0)
