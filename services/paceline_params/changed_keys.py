"""For GEO-SGD: the keys of a table that have changed since each of some marks. No I/O.

A standalone shard sets a mark for each client when that asks, and a job's shard one for each of the last
rounds. For a mark that is unknown the answer is "all". A mark whose backlog outgrows the table is
dropped, so a dead client costs no more than that.
"""

import math

import numpy as np

from paceline.tables.sparse.keys import Keys

_LEAST_BACKLOG = 1 << 16


class ChangedKeys:
    def __init__(self) -> None:
        self._backlogs: dict[str | int, tuple[list[Keys], int]] = {}

    def set_mark(self, mark: str | int, most_marks: float = math.inf) -> None:
        """Count changes from now on. The oldest mark goes if there are too many."""
        self._backlogs[mark] = ([], 0)
        if len(self._backlogs) > most_marks:
            del self._backlogs[next(iter(self._backlogs))]

    def record(self, keys: Keys, table_rows: float = math.inf) -> None:
        """All backlogs share one copy of the keys."""
        if not self._backlogs:
            return
        kept, most = keys.copy(), max(table_rows, _LEAST_BACKLOG)
        for mark, (parts, count) in list(self._backlogs.items()):
            parts.append(kept)
            if (count := count + len(kept)) > 2 * most:
                parts = [np.unique(np.concatenate(parts))]
                if (count := len(parts[0])) >= most:
                    del self._backlogs[mark]
                    continue
            self._backlogs[mark] = (parts, count)

    def since(self, mark: str | int) -> Keys | None:
        """The distinct keys that have changed, or None for all."""
        backlog = self._backlogs.get(mark)
        return None if backlog is None else np.unique(np.concatenate([np.empty(0, np.uint64), *backlog[0]]))

    def forget(self, mark: str | int) -> None:
        self._backlogs.pop(mark, None)
