"""Who is asked for which chunk, and when to ask again. A state machine with no I/O.

- A lane is leased to one loader, which keeps its files open. Lanes move only when their loader goes, or
  to even out the load.
- Reading is pure, so asking twice is harmless. A chunk is asked for again at once if whoever may hold it
  has gone, and otherwise when it is overdue, with growing patience, since it may only be slow.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.data.order.plan import ChunkTask

PATIENCE_SECONDS = 3.0
_MOST_PATIENCE_SECONDS = 60.0


@dataclass
class _ChunkRequest:
    task: ChunkTask
    loader: str | None = None
    due: float = 0.0
    patience: float = PATIENCE_SECONDS
    read: bool = False
    encoded: bool = False


class ChunkLeases:
    def __init__(self, lanes: int, first_choice: int = 0) -> None:
        """`first_choice` varies between feeds, so that those with one lane do not all pick one loader."""
        self._holders: list[str | None] = [None] * lanes
        self._first_choice = first_choice
        self._requests: dict[int, _ChunkRequest] = {}
        self._tokenizers: set[str] = set()

    @property
    def is_waiting(self) -> bool:
        return bool(self._requests)

    def add(self, task: ChunkTask) -> None:
        self._requests[task.number] = _ChunkRequest(task)

    def answered(self, number: int, *, read: bool = False, encoded: bool = False) -> None:
        if request := self._requests.get(number):
            request.read |= read
            request.encoded |= encoded
            if request.read and request.encoded:
                del self._requests[number]

    def due(
        self, now: float, loaders: Sequence[str], tokenizers: Sequence[str]
    ) -> list[tuple[str, ChunkTask]]:
        """The tasks to send now, each with its loader."""
        lost_a_tokenizer = not self._tokenizers.issubset(tokenizers)
        self._tokenizers = set(tokenizers)
        self._lease(loaders)
        asks = []
        for request in self._requests.values():
            lost = lost_a_tokenizer if request.read else request.loader not in loaders
            if lost:
                request.loader, request.due = None, now
            elif not tokenizers:
                request.due = now + request.patience  # Loaders wait for room in the queue meanwhile.
            holder = self._holders[request.task.lane]
            if holder is not None and now >= request.due:
                if request.loader is not None:
                    request.patience = min(2 * request.patience, _MOST_PATIENCE_SECONDS)
                request.loader, request.due = holder, now + request.patience
                asks.append((holder, request.task))
        return asks

    def _lease(self, loaders: Sequence[str]) -> None:
        self._holders = [holder if holder in loaders else None for holder in self._holders]
        if not loaders:
            return
        start = self._first_choice % len(loaders)
        in_turn = [*loaders[start:], *loaders[:start]]
        load = Counter(self._holders)
        for lane, holder in enumerate(self._holders):
            idlest = min(in_turn, key=load.__getitem__)
            if holder is None or load[holder] > load[idlest] + 1:
                load[holder] -= 1
                load[idlest] += 1
                self._holders[lane] = idlest
