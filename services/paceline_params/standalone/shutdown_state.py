"""What a shard writes when it is told to stop, so that the next process in its seat loses nothing.

It is read once and then deleted, since from then on it is out of date.
"""

from itertools import chain

from paceline.base.values import FrozenModel
from paceline.checkpoint.document import Document
from paceline.checkpoint.shard_file import write_shard_file
from paceline.storage.folder import Folder, open_folder
from paceline.wire.messages.model import ShardFile, Stored
from paceline.wire.messages.shards import ShardSlot
from paceline.wire.messages.table_calls import Definition
from paceline.wire.row_layout import Accessor
from paceline_params.standalone.shard import Held, Holdings

_STATE, _TABLES = "shard.json", "tables.bin"


class StoppedTable(FrozenModel):
    """See `Held`. Changes since a base are not tracked across processes, so a delta needs a new one."""

    definition: Definition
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
    answers: dict[str, tuple[int, str]]
    """By line, its last call's serial and encoded answer in hex, which the client may not have got."""


class StopFolder:
    def __init__(self, root: str, job_id: str, seat: ShardSlot) -> None:
        self.files: Folder = open_folder(
            f"{root.rstrip('/')}/stopped-{job_id}-shard-{seat.index}-of-{seat.count}"
        )

    def write(self, member: str, holdings: Holdings, answers: dict[str, tuple[int, str]]) -> None:
        kept = {name: held.contents for name, held in holdings.tables.items() if held.contents}
        state = chain.from_iterable(each.state("checkpoint", 0.0) for each in kept.values())
        stopped = StoppedShard(
            member=member,
            global_step=holdings.global_step,
            tables={
                name: StoppedTable.model_validate(held, from_attributes=True)
                for name, held in holdings.tables.items()
            },
            accessors={name: each.accessor for name, each in kept.items() if each.accessor},
            file=write_shard_file(self.files.location, _TABLES, state),
            answers=answers,
        )
        self.files.write(_STATE, stopped.dump())

    def read(self) -> StoppedShard | None:
        raw = self.files.read(_STATE)
        return StoppedShard.load(raw, self.files.url(_STATE)) if raw else None

    def load(self, stopped: StoppedShard, holdings: Holdings) -> None:
        stored = Stored(folder=self.files.location, files=(stopped.file,), accessors=stopped.accessors)
        holdings.take_over({name: Held(**dict(each)) for name, each in stopped.tables.items()}, stored)
        holdings.global_step = stopped.global_step

    def delete(self) -> None:
        self.files.remove(_STATE)
        self.files.remove("")
