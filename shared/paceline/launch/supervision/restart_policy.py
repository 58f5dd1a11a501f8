"""Decides which processes should run, and what follows when one ends. No I/O: callers pass in the time.

- A slot, such as `trainer-1`, holds one process at a time.
- A slot's first restart is immediate. Further ones wait longer and longer, until there is progress again.
- A slot is given up if its process reports an error, or keeps ending with no progress in between.
- A trainer that keeps ending is not given up while another trainer works, since only its device may be bad.
- A process that stays frozen is killed, so that nobody waits for it for ever.
- Once the job is stopping, only the services that the stop needs are started.
"""

import math
import signal
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from paceline.base.retries import backoff

MOST_CRASHES = 6
MOST_EXITS = 20
"""Kills from outside count only here. Most are harmless, but some are the out-of-memory killer's."""
FROZEN_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 4.0
_FROM_OUTSIDE = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)

ExitDecision = Literal["restart", "give up", "ignore"]


@dataclass(eq=False)
class ProcessSlot:
    service: str
    index: int
    is_filled: bool = False
    not_before: float = 0.0
    kill_at: float = math.inf
    """Set while its process is frozen."""
    exits: int = 0
    crashes: int = 0
    """Both count from the last progress."""

    @property
    def name(self) -> str:
        return f"{self.service}-{self.index}"


class RestartPolicy:
    def __init__(
        self,
        replicas: dict[str, int],
        elsewhere: dict[str, int] | None = None,
        frozen_seconds: float = FROZEN_SECONDS,
    ) -> None:
        """`replicas` counts the processes of the whole job, of which other machines run `elsewhere`."""
        self.frozen_seconds = frozen_seconds
        self.restarts = 0
        self._elsewhere = elsewhere or {}
        self._slots: dict[str, list[ProcessSlot]] = {}
        self._needed_to_stop: Collection[str] | None = None
        self._furthest_step = 0
        self.scale(replicas)

    @property
    def replicas(self) -> dict[str, int]:
        return {name: len(slots) + self._elsewhere.get(name, 0) for name, slots in self._slots.items()}

    @property
    def remote_services(self) -> list[str]:
        """The services that only other machines run."""
        return [name for name, count in self._elsewhere.items() if count and not self._slots[name]]

    def scale(self, replicas: dict[str, int]) -> None:
        for service, total in replicas.items():
            slots, count = self._slots.get(service, []), max(total - self._elsewhere.get(service, 0), 0)
            added = [ProcessSlot(service, index) for index in range(len(slots), count)]
            self._slots[service] = slots[:count] + added

    def stop(self, needed: Collection[str] = ()) -> None:
        self._needed_to_stop = needed

    def is_wanted(self, slot: ProcessSlot) -> bool:
        return slot in self._slots[slot.service]

    def take_due(self, now: float) -> list[ProcessSlot]:
        """The slots to start now. They count as filled until `note_exit`."""
        needed = self._slots if self._needed_to_stop is None else self._needed_to_stop
        empty = (slot for slot in self._all() if not slot.is_filled and slot.service in needed)
        due = [slot for slot in empty if slot.not_before <= now]
        for slot in due:
            slot.is_filled = True
        return due

    def next_deadline(self, now: float) -> float:
        """When the next pause ends, or a frozen process is to be killed."""
        times = (time for slot in self._all() for time in (slot.not_before, slot.kill_at))
        return min((time for time in times if time > now), default=math.inf)

    def note_exit(self, slot: ProcessSlot, status: int, now: float, has_error: bool = False) -> ExitDecision:
        if not self.is_wanted(slot):
            return "ignore"
        pause = backoff(slot.exits, 0.125, _LONGEST_PAUSE_SECONDS) if slot.exits else 0
        slot.is_filled, slot.not_before, slot.kill_at = False, now + pause, math.inf
        slot.exits += 1
        slot.crashes += status not in _FROM_OUTSIDE
        keeps_ending = slot.crashes >= MOST_CRASHES or slot.exits >= MOST_EXITS
        peers = self._slots["trainer"] if slot.service == "trainer" else []
        if has_error or (keeps_ending and all(peer.exits for peer in peers)):
            slot.not_before = math.inf
            return "give up"
        if self._needed_to_stop is not None:
            return "ignore"
        self.restarts += 1
        return "restart"

    def note_frozen(self, slot: ProcessSlot, is_frozen: bool, now: float) -> bool:
        """Returns whether to kill the slot's process."""
        must_kill = is_frozen and now >= slot.kill_at
        is_waiting = is_frozen and not must_kill
        slot.kill_at = min(slot.kill_at, now + self.frozen_seconds) if is_waiting else math.inf
        return must_kill

    def note_step(self, step: int) -> None:
        """Steps that are repeated after a rollback are no progress, or a crash at one step would loop."""
        if step > self._furthest_step:
            self._furthest_step = step
            for slot in self._all():
                self.note_progress(slot)

    def note_progress(self, slot: ProcessSlot) -> None:
        slot.exits = slot.crashes = 0

    def _all(self) -> Iterator[ProcessSlot]:
        return (slot for slots in self._slots.values() for slot in slots)
