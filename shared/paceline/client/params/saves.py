"""`save`, `load` and `clear`. Each prepares on every shard, and takes effect only if all have succeeded."""

import logging
import secrets
from contextlib import suppress

from paceline.base.errors import InputError, JobError, PacelineError
from paceline.checkpoint.store import CheckpointStore
from paceline.client.params.catalog import no_table
from paceline.client.params.errors import ShardUnreachable
from paceline.client.params.session import Session
from paceline.storage.folder import open_folder
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Call, Outcome
from paceline.wire.messages.table_calls import EndSave, SaveMode, StageTables, SwapTables, TableDefinition

log = logging.getLogger(__name__)

_MOST_STAGINGS = 4


async def save(
    session: Session, folder: str, table: str | None, mode: SaveMode, threshold: float, overwrite: bool
) -> str:
    lost = await session.catalog.lost() if table is None else {}
    if not (tables := tuple(each.name for each in await session.catalog.open_all(table, but=lost))):
        raise next(iter(lost.values()), InputError("there is no table to save"))
    for error in lost.values():
        log.warning("the save leaves out a table: %s", error)
    about = dict(calls.SaveCall(save=secrets.token_hex(8), folder=folder, mode=mode, tables=tables))
    try:
        written = await session.shards.ask_all(
            calls.WriteSave(**about, threshold=threshold, overwrite=overwrite), calls.SaveWritten
        )
        if any(each.follows != written[0].follows for each in written):
            raise InputError(
                "the shards' changes count from different saves, as one was cut short; save a base"
            )
        files, follows = tuple(each.file for each in written), written[0].follows
        await session.shards.ask(0, calls.CommitSave(**about, files=files, follows=follows), Outcome)
    except PacelineError as error:
        await _undo(session, error, EndSave(**about, committed=False))
        raise
    await session.shards.ask_all(EndSave(**about, committed=True), Outcome)
    return folder


async def load(session: Session, folders: tuple[str, ...], table: str | None) -> None:
    """A table that exists keeps its settings. Any other is created with those that it was saved with."""
    reads = [await session.shards.ask(0, calls.ReadSave(folder=folder), calls.SaveRead) for folder in folders]
    saved = {each.name: each for each in reads[0].definitions}
    if table is not None and table not in saved:
        raise InputError(f"{folders[0]} has no table {table!r}, only {', '.join(saved)}")
    existing = await session.catalog.definitions()
    definitions = tuple(existing.get(name, saved[name]) for name in saved if table in (None, name))
    step = reads[-1].global_step if table is None else None
    await _replace(session, definitions, step, folders, tuple(each.save for each in reads))


def newest_checkpoint_if_run(folder: str) -> str:
    """As far as this process sees it, since only the shards must."""
    with suppress(OSError, PacelineError):
        checkpoints = CheckpointStore(open_folder(folder))
        return next(map(checkpoints.url, checkpoints.committed()), folder)
    return folder


async def clear(session: Session, table: str | None) -> None:
    existing = await session.catalog.definitions()
    if table is not None and table not in existing:
        raise no_table(table, list(existing))
    definitions = tuple(each for name, each in existing.items() if table in (None, name))
    await _replace(session, definitions, 0 if table is None else None)


async def _replace(
    session: Session,
    definitions: tuple[TableDefinition, ...],
    global_step: int | None,
    folders: tuple[str, ...] = (),
    saves: tuple[str, ...] = (),
) -> None:
    change = secrets.token_hex(8)
    try:
        stage = StageTables(change=change, definitions=definitions, folders=folders, saves=saves)
        await _stage(session, stage)
    except PacelineError as error:
        await _undo(session, error, SwapTables(change=change, commit=False))
        raise
    await session.shards.ask_all(SwapTables(change=change, commit=True, global_step=global_step), Outcome)
    for definition in definitions:
        session.shards.restarts.forget(definition.name)


async def _stage(session: Session, call: StageTables) -> None:
    """A shard that is ready may die while it waits for the others. So the same ones must answer twice."""
    ready = None
    for _ in range(_MOST_STAGINGS):
        await session.shards.ask_all(call, Outcome)
        before, ready = ready, [each.endpoint.member for each in session.shards.connections]
        if ready == before:
            return
    raise JobError("shards keep restarting while they build the tables, so none was replaced; see their logs")


async def _undo(session: Session, cause: PacelineError, call: Call) -> None:
    """It only tidies up, so it is not worth a second wait for a shard that is away."""
    if not isinstance(cause, ShardUnreachable):
        with suppress(PacelineError):
            await session.shards.ask_all(call, Outcome)
