"""Which processes should run, and when one that ended is started again. No I/O.

A slot, such as `trainer-1`, is a place for one process at a time. Its first restart is immediate. Further
ones wait longer and longer until training moves on, and a slot that keeps failing ends the job.
"""

import math
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.config.train import TrainConfig

MOST_CRASHES = 6
MOST_EXITS = 20
"""Kills from outside count only here. Most are harmless, but some are the out-of-memory killer's."""
_LONGEST_PAUSE_SECONDS = 4.0
_FROM_OUTSIDE = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)


@dataclass
class Slot:
    service: str
    index: int
    is_filled: bool = False
    not_before: float = 0.0
    exits: int = 0
    crashes: int = 0

    @property
    def name(self) -> str:
        return f"{self.service}-{self.index}"

    @property
    def is_hopeless(self) -> bool:
        return self.crashes >= MOST_CRASHES or self.exits >= MOST_EXITS

    def note_exit(self, status: int, now: float) -> None:
        self.is_filled = False
        self.not_before = now + (min(0.125 * 2**self.exits, _LONGEST_PAUSE_SECONDS) if self.exits else 0)
        self.exits += 1
        self.crashes += status not in _FROM_OUTSIDE


class Slots:
    def __init__(self, replicas: dict[str, int], elsewhere: dict[str, int] | None = None) -> None:
        """The numbers are those of the whole job, of which other machines run `elsewhere`."""
        self._elsewhere = elsewhere or {}
        self._slots: dict[str, list[Slot]] = {}
        self._furthest = 0
        self.scale(replicas)

    @property
    def replicas(self) -> dict[str, int]:
        return {name: len(slots) + self._elsewhere.get(name, 0) for name, slots in self._slots.items()}

    @property
    def awaited(self) -> list[str]:
        """The services that only other machines run."""
        return [name for name, count in self._elsewhere.items() if count and not self._slots[name]]

    def scale(self, replicas: dict[str, int]) -> None:
        for service, total in replicas.items():
            slots, count = self._slots.get(service, []), max(total - self._elsewhere.get(service, 0), 0)
            self._slots[service] = slots[:count] + [
                Slot(service, index) for index in range(len(slots), count)
            ]

    def is_wanted(self, slot: Slot) -> bool:
        return any(each is slot for each in self._slots[slot.service])

    def ends_job(self, slot: Slot) -> bool:
        """One trainer's device may be broken, and the job goes on for as long as another's is not."""
        others = self._slots["trainer"] if slot.service == "trainer" else []
        return slot.is_hopeless and all(each.exits for each in others)

    def due(self, now: float) -> list[Slot]:
        return [slot for slot in self._all() if not slot.is_filled and slot.not_before <= now]

    def next_due(self, now: float) -> float:
        """When the next pause ends."""
        return min((slot.not_before for slot in self._all() if slot.not_before > now), default=math.inf)

    def note_step(self, step: int) -> None:
        """Steps that are repeated after a rollback are no progress, or a crash at one step would loop."""
        if step <= self._furthest:
            return
        self._furthest = step
        for slot in self._all():
            slot.exits = slot.crashes = 0

    def _all(self) -> Iterator[Slot]:
        return (slot for slots in self._slots.values() for slot in slots)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}" if status else "has left"
    return f"was killed by {signal.Signals(-status).name if -status in signal.valid_signals() else -status}"


def listed(replicas: dict[str, int]) -> str:
    return ", ".join(f"{service}={count}" for service, count in replicas.items() if count)


def spares_warning(trainers: int, train: TrainConfig) -> str | None:
    """In `async` mode every batch is a step of its own, so all trainers work."""
    if trainers <= train.batches_per_step or train.mode == "async":
        return None
    return (
        f"a step has {train.batches_per_step} batches (train.batches_per_step), "
        f"so {trainers - train.batches_per_step} of the {trainers} trainers are spares"
    )
