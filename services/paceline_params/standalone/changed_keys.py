"""For GEO-SGD: the keys that have been pushed to since each client last asked. It has no I/O.

Its rules:
- A client follows a table from its first question on, to which the answer is "all".
- A client whose backlog outgrows the table is dropped, and so is told "all" again. A dead one costs no more.
"""

import numpy as np

from paceline.tables.sparse.keys import Keys

_LEAST_BACKLOG = 1 << 16


class Followers:
    def __init__(self) -> None:
        self._backlogs: dict[str, tuple[list[Keys], int]] = {}

    def note(self, keys: Keys, rows: int) -> None:
        """These keys of a table with that many rows have changed. All backlogs share one copy."""
        if not self._backlogs:
            return
        kept, most = keys.copy(), max(rows, _LEAST_BACKLOG)
        for follower, (parts, count) in list(self._backlogs.items()):
            parts.append(kept)
            if (count := count + len(kept)) > 2 * most:
                parts = [np.unique(np.concatenate(parts))]
                if (count := len(parts[0])) >= most:
                    del self._backlogs[follower]
                    continue
            self._backlogs[follower] = (parts, count)

    def take(self, follower: str) -> Keys | None:
        """The distinct keys that have changed, or None for all."""
        backlog, self._backlogs[follower] = self._backlogs.get(follower), ([], 0)
        return None if backlog is None else np.unique(np.concatenate([np.empty(0, np.uint64), *backlog[0]]))

    def forget(self, follower: str) -> None:
        self._backlogs.pop(follower, None)
