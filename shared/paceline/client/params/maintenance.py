"""Calls that go to every shard, and whose answers add up."""

from collections import defaultdict
from dataclasses import dataclass

from paceline.client.params.catalog import Table
from paceline.client.params.session import Session
from paceline.client.params.shard_group import ShardCall
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Outcome
from paceline.wire.messages.table_calls import Counted, Timing


@dataclass(frozen=True)
class Stat:
    kind: str
    """Either "sparse" or "dense". A dense table's rows are its elements."""
    rows: int
    bytes: int
    """The memory of its rows, their state and their index."""
    rows_by_shard: tuple[int, ...]
    candidates: int
    """Keys that are being counted for admission."""
    evicted: int
    checkpoint: tuple[str, ...]
    """The folders that a shard would come back from."""
    lost: str | None = None
    """Among the sizes of all tables, why this one has none."""


async def stat(session: Session, name: str | None) -> Stat | dict[str, Stat]:
    lost = await session.catalog.lost() if name is None else {}
    stats = {
        table.name: await _measure(session, table) for table in await session.catalog.open_all(name, but=lost)
    }
    for each, error in lost.items():
        kind = "sparse" if (await session.catalog.definitions())[each].sparse else "dense"
        stats[each] = Stat(kind, 0, 0, (), 0, 0, (), str(error))
    return stats if name is None else stats[name]


async def _measure(session: Session, table: Table) -> Stat:
    parts = await session.shards.ask_all(calls.MeasureTable(table=table.name), calls.Measured)
    return Stat(
        kind="sparse" if table.is_sparse else "dense",
        rows=sum(each.rows for each in parts),
        bytes=sum(each.memory for each in parts),
        rows_by_shard=tuple(each.rows for each in parts),
        candidates=sum(each.candidates for each in parts),
        evicted=sum(each.evicted for each in parts),
        checkpoint=parts[0].folders,
    )


async def shrink(session: Session, name: str | None, threshold: float | None) -> int:
    removed = 0
    for table in await session.catalog.open_all(name):
        if (name is not None or table.is_sparse) and table.sparse:
            call = calls.ShrinkTable(table=table.name, threshold=threshold)
            removed += sum(each.count for each in await session.shards.ask_all(call, Counted))
    return removed


async def advance_step(session: Session, batches: int) -> int:
    """The first shard counts and the others follow, so none can drift."""
    step = (await session.shards.ask(0, calls.AdvanceStep(by=batches), Counted)).count
    others = dict.fromkeys(range(1, session.shards.count), ShardCall(calls.AdvanceStep(at_least=step)))
    await session.shards.send(others, Counted)
    return step


async def start_profiler(session: Session) -> None:
    await session.shards.ask_all(calls.StartProfiler(), Outcome)


async def stop_profiler(session: Session) -> list[Timing]:
    found: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    for part in await session.shards.ask_all(calls.StopProfiler(), calls.Profiled):
        for timing in part.timings:
            found[timing.operation, timing.table].append(timing)
    timings = [
        Timing(
            operation=operation,
            table=table,
            calls=sum(each.calls for each in parts),
            seconds=sum(each.seconds for each in parts),
            longest=max(each.longest for each in parts),
        )
        for (operation, table), parts in found.items()
    ]
    return sorted(timings, key=lambda timing: -timing.seconds)


async def stop_servers(session: Session) -> None:
    await session.shards.ask_all(calls.StopServer(), Outcome)
    for connection in session.shards.connections:
        connection.close()
