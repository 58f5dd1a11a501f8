"""Which tables there are. A table's definition never changes, so it is asked for once."""

from collections.abc import Container
from dataclasses import dataclass

from paceline.base.errors import InputError, suggest
from paceline.client.params.errors import TableLost
from paceline.client.params.restart_tracker import table_lost
from paceline.client.params.shard_group import ShardCall, ShardGroup
from paceline.config.lr_schedule import TableSchedule
from paceline.config.standalone import DenseConfig
from paceline.config.table import TableConfig
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.calls import NO_RECORD, Outcome
from paceline.wire.messages.table_calls import TableDefinition
from paceline.wire.row_layout import Accessor


@dataclass(frozen=True)
class Table:
    """A table's settings. Asking a table for those of the other kind is an InputError."""

    definition: TableDefinition
    _accessor: Accessor | None

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def is_sparse(self) -> bool:
        return self.definition.sparse is not None

    @property
    def schedule(self) -> TableSchedule | None:
        return self.definition.schedule

    @property
    def sparse(self) -> TableConfig:
        if self.definition.sparse is None:
            raise InputError(f"table {self.name!r} is dense, and this needs a sparse one")
        return self.definition.sparse

    @property
    def dense(self) -> DenseConfig:
        if self.definition.dense is None:
            raise InputError(f"table {self.name!r} is sparse, and this needs a dense one")
        return self.definition.dense

    @property
    def accessor(self) -> Accessor:
        """A row's layout and rule."""
        if self._accessor is None:
            raise InputError(f"table {self.name!r} is dense, so it has no rows")
        return self._accessor


class Catalog:
    def __init__(self, shards: ShardGroup) -> None:
        self._shards = shards
        self._known: dict[str, Table] = {}

    async def table(self, name: str) -> Table:
        if name not in self._known and not await self._look_up(name):
            raise no_table(name, list(await self.definitions()))
        return self._known[name]

    async def open(self, name: str) -> Table:
        """For a call on the table's contents."""
        self._shards.restarts.check(name)
        return await self.table(name)

    async def open_all(self, name: str | None, but: Container[str] = ()) -> list[Table]:
        """One table, or with None all."""
        names = sorted(await self.definitions()) if name is None else [name]
        return [await self.open(each) for each in names if each not in but]

    async def lost(self) -> dict[str, TableLost]:
        """By table, what a call on it would raise."""
        shards = await self._list()
        used = {*self._known, *(name for shard in shards for name, each in shard.items() if each.used)}
        return {
            name: table_lost(name, index, why)
            for name in sorted(used)
            for index, shard in enumerate(shards)
            if (why := shard[name].lost if name in shard else NO_RECORD)
        }

    async def definitions(self) -> dict[str, TableDefinition]:
        """Of every table, also of the lost ones."""
        listed = {name: each.definition for shard in await self._list() for name, each in shard.items()}
        return {name: table.definition for name, table in self._known.items()} | listed

    async def create(self, definition: TableDefinition) -> Table:
        """The first shard decides between clients that race with different settings."""
        await self._look_up(definition.name)
        await self._shards.ask(0, call := calls.CreateTable(definition=definition), Outcome)
        await self._shards.send(dict.fromkeys(range(1, self._shards.count), ShardCall(call)), Outcome)
        return await self.table(definition.name)

    async def _look_up(self, name: str) -> bool:
        """Whether every shard has the table. It is lost if one lacks it after it was seen to be in use."""
        was_used = name in self._known
        while True:
            found = [shard.get(name) for shard in await self._list()]
            for shard, each in enumerate(found):
                if why := each.lost if each else was_used and NO_RECORD:
                    raise table_lost(name, shard, why)
            if found[0] and all(found):
                self._known[name] = Table(found[0].definition, found[0].accessor)
                return True
            if not (was_used := any(each and each.used for each in found)):
                return False

    async def _list(self) -> list[dict[str, calls.TableListing]]:
        return [each.tables for each in await self._shards.ask_all(calls.ListTables(), calls.TablesListed)]


def no_table(name: str, names: list[str]) -> InputError:
    others = [each for each in names if each != name]
    return InputError(
        f"there is no table {name!r}. {suggest(str(name), others) if others else 'Create it first.'}"
    )
