"""What a shard writes when it is told to stop, so that its next process loses nothing.

It is read once and then deleted, since from then on it is out of date. But a shard that keeps a journal
writes it again from time to time, and the two together are always up to date.
"""

import secrets
from itertools import chain

from pydantic import Field

from paceline.base.values import FrozenModel
from paceline.checkpoint.json_file import Document
from paceline.checkpoint.shard_file import write_shard_file
from paceline.storage.folder import open_folder
from paceline.transport.call_runner import Answers
from paceline.wire.messages.model import ShardFile, Stored
from paceline.wire.messages.shards import ShardSlot
from paceline.wire.messages.table_calls import TableDefinition
from paceline.wire.row_layout import Accessor
from paceline_params.standalone.journal import Journal
from paceline_params.standalone.shard import StandaloneShard, TableEntry

_STATE = "shard.json"


class StoppedTable(FrozenModel):
    """See `TableEntry`. Changes since a base are not tracked across processes, so a delta needs a new one."""

    definition: TableDefinition
    lost: str | None
    folders: tuple[str, ...]
    used: bool
    restored_from: tuple[str, ...]
    saved_since: bool
    grown_from: dict[str, str]


class StoppedShard(Document):
    member: str
    global_step: int
    tables: dict[str, StoppedTable]
    accessors: dict[str, Accessor]
    file: ShardFile
    answers: Answers
    """By caller, its last call's serial and encoded answer in hex, which the client may not have got."""
    journal: str | None = None
    """The file of the calls since."""
    pushes: dict[str, int] = Field(default_factory=dict)
    """By sparse table, the count that seeds its chances."""


class ShutdownFolder:
    def __init__(self, root: str, job_id: str, slot: ShardSlot) -> None:
        self._files = open_folder(f"{root.rstrip('/')}/stopped-{job_id}-shard-{slot.index}-of-{slot.count}")
        self.location = self._files.location

    def write(
        self,
        member: str,
        shard: StandaloneShard,
        answers: Answers,
        *,
        has_journal: bool = False,
    ) -> StoppedShard:
        version = secrets.token_hex(8)
        kept = {name: entry.part for name, entry in shard.tables.items() if entry.part}
        state = chain.from_iterable(each.state() for each in kept.values())
        stopped = StoppedShard(
            member=member,
            global_step=shard.global_step,
            tables={
                name: StoppedTable.model_validate(entry, from_attributes=True)
                for name, entry in shard.tables.items()
            },
            accessors={name: each.accessor for name, each in kept.items() if each.accessor},
            file=write_shard_file(self.location, f"tables-{version}.bin", state),
            journal=f"journal-{version}.bin" if has_journal else None,
            pushes={name: entry.sparse.pushes for name, entry in shard.tables.items() if entry.sparse},
            answers=answers,
        )
        if stopped.journal:
            self._files.write(stopped.journal, b"")
        self._files.write(_STATE, stopped.dump())
        for name in set(self._files.names("")) - {_STATE, stopped.file.name, stopped.journal}:
            self._files.remove(name)
        return stopped

    def journal_of(self, stopped: StoppedShard) -> Journal | None:
        path = self._files.local_path(stopped.journal) if stopped.journal else None
        return Journal(path) if path else None

    def read(self) -> StoppedShard | None:
        raw = self._files.read(_STATE)
        return StoppedShard.load(raw, self._files.url(_STATE)) if raw else None

    def load(self, stopped: StoppedShard, shard: StandaloneShard) -> None:
        stored = Stored(folder=self.location, files=(stopped.file,), accessors=stopped.accessors)
        shard.tables = {}
        shard.take_over({name: TableEntry(**dict(each)) for name, each in stopped.tables.items()}, stored)
        shard.global_step = stopped.global_step
        for name, entry in shard.tables.items():
            if entry.sparse:
                entry.sparse.pushes = stopped.pushes.get(name, 0)

    def delete(self) -> None:
        self._files.remove(_STATE)
        self._files.remove("")
