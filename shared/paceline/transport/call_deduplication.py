"""Which calls have been begun, so that none is begun twice. It has no I/O.

Its rules:
- The calls with one `line`, which is a caller's id, have rising serials. Only the last can be asked about.
- The work of a caller that has long been silent is dropped, since it may hold a large answer. Its serial is
  kept, so a repeat that comes even later is refused and not run.
"""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")

KEEP_SECONDS = 600.0
MOST_CALLERS = 100_000


class CallLog(Generic[T]):
    def __init__(self) -> None:
        self._serials: OrderedDict[str, int] = OrderedDict()
        self._work: OrderedDict[str, tuple[T, float]] = OrderedDict()

    def is_new(self, caller: str, serial: int) -> bool:
        return serial > self._serials.get(caller, -1)

    def add(self, caller: str, serial: int, work: T, now: float) -> None:
        self._serials[caller] = serial
        self._serials.move_to_end(caller)
        self._keep(caller, work, now)
        while now - next(iter(self._work.values()))[1] > KEEP_SECONDS:
            self._work.popitem(last=False)
        if len(self._serials) > MOST_CALLERS:
            self._work.pop(self._serials.popitem(last=False)[0], None)

    def find(self, caller: str, serial: int, now: float) -> T | None:
        """The work of this call, unless it is unknown, or a later one has taken its place."""
        if self._serials.get(caller) != serial or caller not in self._work:
            return None
        work, _ = self._work[caller]
        self._keep(caller, work, now)
        return work

    def latest(self) -> dict[str, tuple[int, T]]:
        """Each caller's last serial and its work, unless that has been dropped."""
        return {caller: (self._serials[caller], work) for caller, (work, _) in self._work.items()}

    def _keep(self, caller: str, work: T, now: float) -> None:
        self._work[caller] = (work, now)
        self._work.move_to_end(caller)
