"""A standalone shard's tables, and the calls on them, one at a time. Its only I/O is that of saves.

Its rules:
- A table that this process restored serves a client only once that client has been told so. After the table's
  next save, only the clients that knew the previous process still have to be told.
- A table that it could not restore serves nobody, until it is loaded or cleared.
- A table is replaced only by one that has been built in full beside it.
- A delta counts from the last base or delta that was committed, and from nothing else.
- Only the allowed folders are read or written, whoever names another.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, cast

from paceline.base.errors import InputError, JobError, MessageError, PacelineError
from paceline.checkpoint.shard_file import write_shard_file
from paceline.storage.folder import open_folder
from paceline.tables.sparse.update_rule import Rules
from paceline.transport.payloads import DONE, NO_PAYLOAD, Allocator, Reply
from paceline.wire.message import Message
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import NO_RECORD, Call, Goodbye, Restarted
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import ShardSlot
from paceline.wire.messages.table_calls import TableDefinition
from paceline_params.standalone import save_manifest as manifests
from paceline_params.standalone.allowed_folders import AllowedFolders
from paceline_params.standalone.save_manifest import SaveManifest

if TYPE_CHECKING:
    from paceline_params.sparse_part import SparsePart
    from paceline_params.standalone.dense_part import DensePart

log = logging.getLogger(__name__)


@dataclass
class TableEntry:
    definition: TableDefinition
    part: "SparsePart | DensePart | None" = None
    lost: str | None = None
    """Why `part` is None."""
    folders: tuple[str, ...] = ()
    """What a successor would restore it from."""
    used: bool = True
    restored_from: tuple[str, ...] = ()
    saved_since: bool = False
    last_checkpoint: str | None = None
    last_base: str | None = None
    """The saves that it was last written to, committed or not."""
    grown_from: dict[str, str] = field(default_factory=dict)
    """By folder, the saves that it was loaded from or written to, with nothing lost since."""

    @property
    def sparse(self) -> "SparsePart | None":
        return cast("SparsePart | None", self.part) if self.definition.sparse else None


class StandaloneShard:
    def __init__(self, slot: ShardSlot, rules: Rules, allowed: AllowedFolders) -> None:
        self.tables: dict[str, TableEntry] = {}
        self.global_step = 0
        self.staged: dict[str, dict[str, TableEntry]] = {}
        """The tables that wait to be swapped in, by the id of their load or clear."""
        self.slot, self._rules, self._allowed = slot, rules, allowed

    def take_over(self, tables: Mapping[str, TableEntry], stored: Stored) -> None:
        """Go on with what a predecessor wrote as it stopped."""
        for name, entry in tables.items():
            if not entry.lost:
                entry.part = self._new_part(entry.definition)
                entry.part.load([stored])
            self.tables[name] = entry

    def restore(self) -> None:
        """Bring back the tables that a predecessor's record names."""
        for name, entry in list(self.tables.items()):
            if not entry.folders:
                entry.lost = "no checkpoint of it had been saved"
            else:
                try:
                    self._allowed.check(*entry.folders)
                    self.tables[name] = self._build_entry(entry.definition, _read_saves(entry.folders))
                    self.tables[name].restored_from = entry.folders
                    self.tables[name].grown_from = {}
                except (PacelineError, OSError) as error:
                    entry.lost = f"could not load {', '.join(entry.folders)} ({error})"
            outcome = f"is lost: {entry.lost}" if entry.lost else f"is back from {entry.folders}"
            log.warning("table %r %s", name, outcome)

    def restart_report(self, call: Call, name: str) -> Restarted | None:
        """What the caller must be told in place of an answer about this table."""
        entry = self.tables.get(name)
        if entry is None or entry.part is None:
            return Restarted(table=name, lost=entry.lost if entry else NO_RECORD)
        entry.used = True
        if entry.restored_from and name not in call.heard and not (entry.saved_since and call.newcomer):
            return Restarted(table=name, folders=entry.restored_from)
        return None

    def serve(self, call: Call, payload: memoryview, allocate: Allocator) -> Reply:
        if isinstance(call, calls.TableCall):
            restarted = self.restart_report(call, call.table)
            return (restarted, NO_PAYLOAD) if restarted else self._serve_table(call, payload, allocate)
        if isinstance(call, calls.SaveCall | calls.ReadSave | calls.StageTables):
            self._allowed.check(*(call.folders if isinstance(call, calls.StageTables) else [call.folder]))
        try:
            return self._serve_other(call) or DONE[0], NO_PAYLOAD
        except OSError as error:
            raise JobError(f"shard {self.slot.index}: {error}") from None

    def _serve_table(self, call: calls.TableCall, payload: memoryview, allocate: Allocator) -> Reply:
        entry = self.tables[call.table]
        factor = schedule.factor(self.global_step) if (schedule := entry.definition.schedule) else 1.0
        answer, data = _part(entry).serve(call, payload, allocate, factor)
        if isinstance(answer, calls.Measured):
            answer = answer.model_copy(update={"folders": entry.folders})
        return answer, data

    def _serve_other(self, call: Call) -> Message | None:
        match call:
            case calls.ListTables():
                return calls.TablesListed(tables={name: _listing(each) for name, each in self.tables.items()})
            case calls.CreateTable():
                self.tables[call.definition.name] = self.entry_for(call.definition)
            case calls.AdvanceStep():
                self.global_step = max(self.global_step, call.at_least) + call.by
                return calls.Counted(count=self.global_step)
            case calls.WriteSave() | calls.CommitSave():
                for name in call.tables:
                    if restarted := self.restart_report(call, name):
                        return restarted
                if isinstance(call, calls.WriteSave):
                    return self._write(call)
                self._commit(call)
            case calls.EndSave():
                self._end_save(call)
            case calls.ReadSave():
                read = manifests.read_manifest(call.folder)
                definitions = tuple(read.definitions.values())
                return calls.SaveRead(save=read.save, definitions=definitions, global_step=read.global_step)
            case calls.StageTables():
                self._stage(call)
            case calls.SwapTables():
                self._swap(call)
            case Goodbye():
                for part in filter(None, (entry.sparse for entry in self.tables.values())):
                    part.changes.forget(call.line)
            case _:
                raise MessageError("a shard has no such operation")
        return None

    def _new_part(self, definition: TableDefinition) -> "SparsePart | DensePart":
        """numba and torch are imported only once a table needs them."""
        if definition.sparse:
            from paceline_params.sparse_part import SparsePart, compile_kernels

            compile_kernels()
            return SparsePart(definition.name, definition.sparse, self.slot, self._rules)
        from paceline_params.standalone.dense_part import DensePart

        assert definition.dense
        return DensePart(definition.name, definition.dense, self.slot)

    def entry_for(self, definition: TableDefinition) -> TableEntry:
        """The table of that name, or a new one that the shard does not hold yet."""
        if definition.sparse and definition.sparse.init_from:
            raise InputError("init_from is for a job's tables; here, use push_sparse_param or load")
        if not (entry := self.tables.get(definition.name)):
            return TableEntry(definition, self._new_part(definition), used=False)
        if entry.definition != definition:
            raise InputError(
                f"table {definition.name!r} exists with other settings "
                f"({_difference(entry.definition, definition)}); give the same ones, or another name"
            )
        return entry

    def _write(self, call: calls.WriteSave) -> calls.SaveWritten:
        if (old := manifests.check_replaceable(call)) and not call.overwrite:
            self._check_grown_from(old, call.folder)
        tables, follows = {name: self.tables[name] for name in call.tables}, {}
        for name, entry in tables.items():
            if call.mode == "delta" and entry.sparse:
                if (base := entry.sparse.deltas.base) is None:
                    raise InputError(f"table {name!r} has no base for a delta to follow; save a base first")
                follows[name] = base
        for entry in tables.values():
            if call.mode == "checkpoint":
                entry.last_checkpoint = call.save
            elif call.mode == "base":
                entry.last_base = call.save
        state = chain.from_iterable(_part(each).state(call) for each in tables.values())
        file = write_shard_file(call.folder, manifests.file_name(call.save, self.slot.index), state)
        return calls.SaveWritten(file=file, follows=follows)

    def _check_grown_from(self, old: SaveManifest, folder: str) -> None:
        for name in old.definitions:
            if old.save not in self.tables[name].grown_from.values():
                raise InputError(
                    f"{folder} holds a {old.mode} that shard {self.slot.index}'s part of {name!r} has not "
                    "grown from: it has restarted, been cleared, or never loaded it. Load it, save to "
                    "another folder, or give --overwrite."
                )

    def _commit(self, call: calls.CommitSave) -> None:
        tables = {name: self.tables[name] for name in call.tables}
        manifest = SaveManifest(
            save=call.save,
            mode=call.mode,
            global_step=self.global_step,
            definitions={name: entry.definition for name, entry in tables.items()},
            accessors={name: entry.sparse.accessor for name, entry in tables.items() if entry.sparse},
            follows=call.follows,
            files=call.files,
        )
        manifests.commit(call, manifest)

    def _end_save(self, call: calls.EndSave) -> None:
        if not call.committed:
            if not (found := manifests.find_manifest(call.folder)) or found.save != call.save:
                open_folder(call.folder).remove(manifests.file_name(call.save, self.slot.index))
            return
        for entry in filter(None, map(self.tables.get, call.tables)):
            if call.save in (entry.last_checkpoint, entry.last_base):
                entry.grown_from[call.folder] = call.save
            if call.mode == "checkpoint":
                entry.folders = (call.folder,)
                entry.saved_since |= entry.last_checkpoint == call.save
            elif entry.sparse:
                entry.sparse.deltas.confirm(call.save)

    def _stage(self, call: calls.StageTables) -> None:
        if call.change in self.staged:
            return
        saves = _read_saves(call.folders)
        if tuple(manifest.save for _, manifest in saves) != call.saves:
            raise JobError(
                f"shard {self.slot.index} and shard 0 find different saves in {call.folders[0]}; load again"
            )
        self.staged[call.change] = {each.name: self._build_entry(each, saves) for each in call.definitions}

    def _swap(self, call: calls.SwapTables) -> None:
        staged = self.staged.pop(call.change, None)
        if not call.commit:
            return
        if staged is None:
            raise JobError(
                f"shard {self.slot.index} has lost the tables that it had staged, while any other shard has "
                "replaced its part; repeat the call"
            )
        self.tables.update(staged)
        self.global_step = self.global_step if call.global_step is None else call.global_step

    def _build_entry(self, definition: TableDefinition, saves: list[tuple[str, SaveManifest]]) -> TableEntry:
        manifests.check_chain(definition.name, saves)
        part = self._new_part(definition)
        entry = TableEntry(definition, part, folders=tuple(folder for folder, _ in saves), used=bool(saves))
        entry.grown_from = {folder: manifest.save for folder, manifest in saves}
        for folder, manifest in saves:
            manifests.check_fit(definition, part.accessor, folder, manifest)
        if saves:
            _, last = saves[-1]
            stored = [manifest.stored(folder) for folder, manifest in saves]
            part.load(stored, base=None if last.mode == "checkpoint" else last.save)
        return entry


def _read_saves(folders: tuple[str, ...]) -> list[tuple[str, SaveManifest]]:
    return [(folder, manifests.read_manifest(folder)) for folder in folders]


def _part(entry: TableEntry) -> "SparsePart | DensePart":
    assert entry.part, "`restart_report` turns away the calls on a lost table"
    return entry.part


def _listing(entry: TableEntry) -> calls.TableListing:
    accessor = entry.part.accessor if entry.part else None
    return calls.TableListing(
        definition=entry.definition, accessor=accessor, used=entry.used, lost=entry.lost
    )


def _difference(old: TableDefinition, new: TableDefinition) -> str:
    if (old.sparse is None) != (new.sparse is None):
        return f"it is {'sparse' if old.sparse else 'dense'}"
    was, wanted = (dict(each.sparse or each.dense or ()) | {"schedule": each.schedule} for each in (old, new))
    return ", ".join(
        f"{key} is {value!r}, not {wanted[key]!r}" for key, value in was.items() if value != wanted[key]
    )
