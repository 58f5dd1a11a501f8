"""A standalone shard's tables, and the calls on them, one at a time. Its only I/O is that of saves.

Its rules:
- A table that this process restored serves no client that has not heard so. Once it has been saved again,
  only those need to hear who knew the process before.
- A table that it could not restore serves nobody, until it is loaded or cleared.
- A table is replaced only by one that has been built in full beside it.
- A delta counts from the last base or delta that was committed, and from nothing else.
- No folder outside its bounds is read or written, whoever names it.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

from paceline.base.errors import InputError, JobError, MessageError, PacelineError
from paceline.checkpoint.shard_file import write_shard_file
from paceline.client.params.catalog import NO_RECORD
from paceline.storage.folder import open_folder
from paceline.tables.sparse.rule import Rules
from paceline.transport.direct_connection import NOTHING
from paceline.transport.rpc_server import Reply
from paceline.transport.shared_window import Room
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import Call, Goodbye, Restarted
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import ShardSlot
from paceline.wire.messages.table_calls import Definition
from paceline_params.sparse_reads import DONE
from paceline_params.standalone import save_manifest as manifests
from paceline_params.standalone.allowed_folders import Bounds
from paceline_params.standalone.save_manifest import SaveManifest
from paceline_params.standalone.table import TablePart, build

log = logging.getLogger(__name__)


@dataclass
class Held:
    definition: Definition
    contents: TablePart | None = None
    lost: str | None = None
    """Why it has no contents."""
    folders: tuple[str, ...] = ()
    """What a successor would restore it from."""
    used: bool = True
    restored_from: tuple[str, ...] = ()
    saved_since: bool = False
    published: str | None = None
    """The base or delta that its changes count from."""
    writing: str | None = None
    """The checkpoint that it was last written to."""
    publishing: str | None = None
    """The base or delta that it was last written to."""
    grown_from: dict[str, str] = field(default_factory=dict)
    """By folder, the saves that it was loaded from or written to, with nothing lost since."""


class Holdings:
    def __init__(self, seat: ShardSlot, rules: Rules, bounds: Bounds) -> None:
        self.tables: dict[str, Held] = {}
        self.global_step = 0
        self.staged: dict[str, dict[str, Held]] = {}
        """By change."""
        self._seat, self._rules, self._bounds = seat, rules, bounds

    def take_over(self, tables: Mapping[str, Held], stored: Stored) -> None:
        """Go on with what a predecessor wrote as it stopped."""
        for name, held in tables.items():
            if not held.lost:
                held.contents = build(held.definition, self._seat, self._rules)
                held.contents.fill("checkpoint", [stored])
            self.tables[name] = held

    def restore(self) -> None:
        """Bring back the tables that a predecessor's record names."""
        for name, held in list(self.tables.items()):
            if not held.folders:
                held.lost = "no checkpoint of it had been saved"
            else:
                try:
                    self._bounds.check(*held.folders)
                    self.tables[name] = self._built(held.definition, _read_saves(held.folders))
                    self.tables[name].restored_from = held.folders
                    self.tables[name].grown_from = {}
                except (PacelineError, OSError) as error:
                    held.lost = f"could not load {', '.join(held.folders)} ({error})"
            log.warning(
                "table %r %s", name, f"is lost: {held.lost}" if held.lost else f"is back from {held.folders}"
            )

    def notice(self, call: Call, name: str) -> Restarted | None:
        """What the caller must be told in place of an answer about this table."""
        held = self.tables.get(name)
        if held is None or held.contents is None:
            return Restarted(table=name, lost=held.lost if held else NO_RECORD)
        held.used = True
        if held.restored_from and name not in call.heard and not (held.saved_since and call.newcomer):
            return Restarted(table=name, folders=held.restored_from)
        return None

    def serve(self, call: Call, payload: memoryview, room: Room) -> Reply:
        if isinstance(call, calls.TableCall):
            notice = self.notice(call, call.table)
            return (notice, NOTHING) if notice else self._serve_table(call, payload, room)
        if isinstance(call, calls.SaveCall | calls.ReadSave | calls.StageTables):
            self._bounds.check(*(call.folders if isinstance(call, calls.StageTables) else [call.folder]))
        try:
            return self._serve_other(call)
        except OSError as error:
            raise JobError(f"shard {self._seat.index}: {error}") from None

    def _serve_table(self, call: calls.TableCall, payload: memoryview, room: Room) -> Reply:
        held = self.tables[call.table]
        schedule = held.definition.schedule
        answer, data = _contents(held).serve(
            call, payload, room, schedule.factor(self.global_step) if schedule else 1.0
        )
        if isinstance(answer, calls.Measured):
            answer = answer.model_copy(update={"folders": held.folders})
        return answer, data

    def _serve_other(self, call: Call) -> Reply:
        match call:
            case calls.ListTables():
                return calls.TablesListed(
                    tables={name: _listed(held) for name, held in self.tables.items()}
                ), NOTHING
            case calls.CreateTable():
                self._create(call.definition)
            case calls.AdvanceStep():
                self.global_step = max(self.global_step, call.at_least) + call.by
                return calls.Counted(count=self.global_step), NOTHING
            case calls.WriteSave() | calls.CommitSave():
                if notice := next(filter(None, (self.notice(call, name) for name in call.tables)), None):
                    return notice, NOTHING
                return (
                    (self._write(call), NOTHING) if isinstance(call, calls.WriteSave) else self._commit(call)
                )
            case calls.EndSave():
                self._end_save(call)
            case calls.ReadSave():
                read = manifests.read_manifest(call.folder)
                definitions = tuple(read.definitions.values())
                return calls.SaveRead(
                    save=read.save, definitions=definitions, global_step=read.global_step
                ), NOTHING
            case calls.StageTables():
                self._stage(call)
            case calls.SwapTables():
                self._swap(call)
            case Goodbye():
                for contents in filter(None, (held.contents for held in self.tables.values())):
                    contents.forget(call.line)
            case _:
                raise MessageError("a shard has no such operation")
        return DONE

    def _create(self, definition: Definition) -> None:
        if not (held := self.tables.get(definition.name)):
            self.tables[definition.name] = Held(
                definition, build(definition, self._seat, self._rules), used=False
            )
        elif held.definition != definition:
            raise InputError(
                f"table {definition.name!r} exists with other settings "
                f"({_difference(held.definition, definition)}); give the same ones, or another name"
            )

    def _write(self, call: calls.WriteSave) -> calls.SaveWritten:
        if (old := manifests.check_replaceable(call)) and not call.overwrite:
            self._check_grown_from(old, call.folder)
        tables, follows = {name: self.tables[name] for name in call.tables}, {}
        for name, held in tables.items():
            if call.mode == "delta" and held.definition.sparse:
                if held.published is None:
                    raise InputError(f"table {name!r} has no base for a delta to follow; save a base first")
                follows[name] = held.published
        for held in tables.values():
            if call.mode == "checkpoint":
                held.writing = call.save
            else:
                held.publishing = call.save
        state = chain.from_iterable(
            _contents(held).state(call.mode, call.threshold) for held in tables.values()
        )
        file = write_shard_file(call.folder, manifests.file_name(call.save, self._seat.index), state)
        return calls.SaveWritten(file=file, follows=follows)

    def _check_grown_from(self, old: SaveManifest, folder: str) -> None:
        for name in old.definitions:
            if old.save not in self.tables[name].grown_from.values():
                raise InputError(
                    f"{folder} holds a {old.mode} that shard {self._seat.index}'s part of {name!r} has not "
                    "grown from: it has restarted, been cleared, or never loaded it. Load it, save to "
                    "another folder, or give --overwrite."
                )

    def _commit(self, call: calls.CommitSave) -> Reply:
        tables = {name: self.tables[name] for name in call.tables}
        manifest = SaveManifest(
            save=call.save,
            mode=call.mode,
            global_step=self.global_step,
            definitions={name: held.definition for name, held in tables.items()},
            accessors={
                name: accessor for name, held in tables.items() if (accessor := _contents(held).accessor)
            },
            follows=call.follows,
            files=call.files,
        )
        manifests.commit(call, manifest)
        return DONE

    def _end_save(self, call: calls.EndSave) -> None:
        if not call.committed:
            if not (found := manifests.find_manifest(call.folder)) or found.save != call.save:
                open_folder(call.folder).remove(manifests.file_name(call.save, self._seat.index))
            return
        for held in filter(None, map(self.tables.get, call.tables)):
            if call.mode != "delta" and call.save in (held.writing, held.publishing):
                held.grown_from[call.folder] = call.save
            if call.mode == "checkpoint":
                held.folders = (call.folder,)
                held.saved_since |= held.writing == call.save
            elif held.publishing == call.save:
                _contents(held).confirm()
                held.published = call.save
            else:  # Another base or delta, or a load, came between.
                held.published = None

    def _stage(self, call: calls.StageTables) -> None:
        if call.change in self.staged:
            return
        saves = _read_saves(call.folders)
        if tuple(manifest.save for _, manifest in saves) != call.saves:
            raise JobError(
                f"shard {self._seat.index} and shard 0 find different saves in {call.folders[0]}; load again"
            )
        self.staged[call.change] = {each.name: self._built(each, saves) for each in call.definitions}

    def _swap(self, call: calls.SwapTables) -> None:
        staged = self.staged.pop(call.change, None)
        if not call.commit:
            return
        if staged is None:
            raise JobError(
                f"shard {self._seat.index} has lost what it had made ready, while any other shard has "
                "replaced its part; repeat the call"
            )
        self.tables.update(staged)
        self.global_step = self.global_step if call.global_step is None else call.global_step

    def _built(self, definition: Definition, saves: list[tuple[str, SaveManifest]]) -> Held:
        manifests.check_chain(definition.name, saves)
        contents = build(definition, self._seat, self._rules)
        held = Held(definition, contents, folders=tuple(folder for folder, _ in saves), used=bool(saves))
        held.grown_from = {folder: manifest.save for folder, manifest in saves}
        for folder, manifest in saves:
            manifests.check_fit(definition, contents.accessor, folder, manifest)
        if saves:
            _, last = saves[-1]
            contents.fill(last.mode, [manifest.stored(folder) for folder, manifest in saves])
            held.published = None if last.mode == "checkpoint" else last.save
        return held


def _read_saves(folders: tuple[str, ...]) -> list[tuple[str, SaveManifest]]:
    return [(folder, manifests.read_manifest(folder)) for folder in folders]


def _contents(held: Held) -> TablePart:
    assert held.contents, "`notice` turns away the calls on a lost table"
    return held.contents


def _listed(held: Held) -> calls.Listed:
    accessor = held.contents.accessor if held.contents else None
    return calls.Listed(definition=held.definition, accessor=accessor, used=held.used, lost=held.lost)


def _difference(old: Definition, new: Definition) -> str:
    if (old.sparse is None) != (new.sparse is None):
        return f"it is {'sparse' if old.sparse else 'dense'}"
    was, wanted = (dict(each.sparse or each.dense or ()) | {"schedule": each.schedule} for each in (old, new))
    return ", ".join(
        f"{key} is {value!r}, not {wanted[key]!r}" for key, value in was.items() if value != wanted[key]
    )
