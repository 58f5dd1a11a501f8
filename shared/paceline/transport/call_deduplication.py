"""Which calls have been begun, so that none is begun twice. It has no I/O.

Its rules:
- A line's calls have rising serials, and only its last can be asked about.
- The work of a line that has long been silent is let go, since it may hold a large answer. Its serial is
  kept, so a repeat that comes even later is refused and not carried out.
"""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")

KEEP_SECONDS = 600.0
MOST_LINES = 100_000


class CallLog(Generic[T]):
    def __init__(self) -> None:
        self._serials: OrderedDict[str, int] = OrderedDict()
        self._work: OrderedDict[str, tuple[T, float]] = OrderedDict()

    def is_new(self, line: str, serial: int) -> bool:
        return serial > self._serials.get(line, -1)

    def enter(self, line: str, serial: int, work: T, now: float) -> None:
        self._serials[line] = serial
        self._serials.move_to_end(line)
        self._keep(line, work, now)
        while now - next(iter(self._work.values()))[1] > KEEP_SECONDS:
            self._work.popitem(last=False)
        if len(self._serials) > MOST_LINES:
            self._work.pop(self._serials.popitem(last=False)[0], None)

    def find(self, line: str, serial: int, now: float) -> T | None:
        """The work of this call, unless it is unknown, or a later one has taken its place."""
        if self._serials.get(line) != serial or line not in self._work:
            return None
        work, _ = self._work[line]
        self._keep(line, work, now)
        return work

    def latest(self) -> dict[str, tuple[int, T]]:
        """Each line's last serial and its work, unless that has been let go."""
        return {line: (self._serials[line], work) for line, (work, _) in self._work.items()}

    def _keep(self, line: str, work: T, now: float) -> None:
        self._work[line] = (work, now)
        self._work.move_to_end(line)
