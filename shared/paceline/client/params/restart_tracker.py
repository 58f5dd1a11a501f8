"""Which restarts of shards a client has told its program about. It has no I/O.

Its rules:
- A restart counts as acknowledged only once the program has taken its error from a future. So a push that
  nobody waits for cannot swallow it.
- Until then every call on that table fails, and is not sent.
- An acknowledgement holds for one process, and not for the shard's next one.
"""

from collections import defaultdict

from paceline.client.params.errors import ShardRestarted, TableLost
from paceline.wire.messages.calls import Restarted


class RestartTracker:
    def __init__(self) -> None:
        self._acknowledged: dict[str, set[str]] = defaultdict(set)
        self._pending: dict[str, tuple[ShardRestarted, list[str]]] = {}

    def acknowledged(self, member: str) -> tuple[str, ...]:
        return tuple(self._acknowledged.get(member, ()))

    def check(self, table: str) -> None:
        """Raise a restart of this table that the program has yet to see."""
        if table not in self._pending:
            return
        error, members = self._pending[table]
        if not error.is_seen:
            raise error.with_traceback(None)
        for member in members:
            self._acknowledged[member].add(table)
        del self._pending[table]

    def forget(self, table: str) -> None:
        """The table has been replaced on every shard."""
        self._pending.pop(table, None)

    def note(self, reports: dict[int, tuple[str, Restarted]]) -> ShardRestarted | TableLost:
        """The error for one call's reports, which are by shard and have the member that sent them."""
        for shard, (_, report) in reports.items():
            if report.lost:
                return table_lost(report.table, shard, report.lost)
        _, first = next(iter(reports.values()))
        members = {shard: member for shard, (member, each) in reports.items() if each.table == first.table}
        error = _restarted(first, tuple(members))
        self._pending[first.table] = (error, list(members.values()))
        return error


def table_lost(table: str, shard: int, why: str) -> TableLost:
    error = TableLost(
        f"table {table!r} is lost: shard {shard} restarted, and {why}. "
        "Fill it again with `load`, or start it empty with `clear`."
    )
    error.table = table
    return error


def _restarted(report: Restarted, shards: tuple[int, ...]) -> ShardRestarted:
    error = ShardRestarted(
        f"shard {' and '.join(map(str, shards))} restarted, and its part of table {report.table!r} came back "
        f"from {', '.join(report.folders)}. Any other shard has kept what was pushed since. "
        "Go on as it is, or take all of them back to that checkpoint with `load`."
    )
    error.table, error.shards = report.table, shards
    error.checkpoint = report.folders[0] if len(report.folders) == 1 else list(report.folders)
    return error
