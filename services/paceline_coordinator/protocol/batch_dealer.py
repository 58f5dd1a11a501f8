"""Which trainer computes which batch. No I/O.

Its rules:
- A trainer holds one task at a time, and the quickest idle trainer gets the next.
- A task that is folded in order is dealt only a little past the lowest unfinished one, which bounds what
  shards must hold back.
- Nobody is taken for dead. A task whose holders are all silent is dealt again, and an idle trainer repeats
  a task that it would have finished by now. The first answer counts, whoever gives it.
- A task that names its trainer goes to no other, and is dropped once that one no longer works.
- If several trainers crash on one task, the job fails.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from paceline.base.errors import JobError
from paceline.bus.membership import Membership
from paceline.wire.message import Outgoing
from paceline.wire.messages.training import Answer, Deal, Done, JobPlan, Task

RESEND_SECONDS = 1.0
MOST_DEATHS = 5
_REST_SECONDS = 0.25
"""How long a trainer that dropped a task gets no other."""
_UNKNOWN_PACE_SECONDS = 5.0
_DEAD_SECONDS = 10.0


@dataclass
class _Hold:
    deal: Deal
    since: float
    sent: float


class DealerProtocol(Protocol):
    def add(self, task: Task) -> None: ...
    def on_message(self, answer: Answer, now: float) -> Task | None: ...
    def deal(self, membership: Membership, now: float) -> list[Outgoing]: ...

    def is_busy(self, trainer: str) -> bool: ...


class Dealer:
    def __init__(self, plan: JobPlan, coordinator: str) -> None:
        self._plan = plan
        self._coordinator = coordinator
        self._open: dict[int, Task] = {}
        self._holds: dict[str, _Hold] = {}
        self._batch_seconds: dict[str, dict[str, float]] = defaultdict(dict)
        """Seconds for a batch, by kind of task and by trainer."""
        self._resting: dict[str, float] = {}
        self._working: list[str] = []
        self._serial = 0

    def add(self, task: Task) -> None:
        """All open tasks are of one kind, and differ in their indices."""
        self._open[task.index] = task

    def on_message(self, answer: Answer, now: float) -> Task | None:
        """Returns the task that the answer is about, if it is still open. `Done` closes it."""
        hold = self._holds.get(answer.trainer)
        if hold is None or (answer.generation, answer.serial) != (self._plan.generation, hold.deal.serial):
            return None
        del self._holds[answer.trainer]
        is_open = self._is_open(hold)
        if not isinstance(answer, Done):
            self._resting[answer.trainer] = now + _REST_SECONDS
        else:
            self._batch_seconds[hold.deal.task.kind][answer.trainer] = (now - hold.since) / _size(
                hold.deal.task
            )
            if is_open:
                del self._open[hold.deal.task.index]
        return hold.deal.task if is_open else None

    def deal(self, membership: Membership, now: float) -> list[Outgoing]:
        working = membership.working("trainer")
        if working != self._working:
            self._forget(set(working) & set(self._working), membership)
            self._working = working
        orders = self._repeat(working, now)
        idle = [each for each in working if each not in self._holds and self._resting.get(each, now) <= now]
        for orphan in [task for task in self._open.values() if task.trainer and task.trainer not in working]:
            del self._open[orphan.index]
        if named := [task for task in self._open.values() if task.trainer]:
            return orders + [self._give(task.trainer, task, now) for task in named if task.trainer in idle]
        if not (idle and self._open):
            return orders
        starts = self._starts(set(working), membership)
        within_reach = [self._open[index] for index in sorted(self._open)]
        if within_reach[0].count:
            limit = within_reach[0].index + 2 * len(working)
            within_reach = [task for task in within_reach if task.index < limit]
        batch_seconds = self._batch_seconds[within_reach[0].kind]
        quickest = min(batch_seconds.values(), default=_UNKNOWN_PACE_SECONDS)
        unheld = (task for task in within_reach if task.index not in starts)
        for trainer in sorted(idle, key=lambda each: batch_seconds.get(each, 0.0)):
            task = next(unheld, None) or _overdue(
                within_reach, starts, batch_seconds.get(trainer, quickest), now
            )
            if task is None:
                break  # Nor is there any for a slower trainer.
            starts.setdefault(task.index, []).append(now)
            orders.append(self._give(trainer, task, now))
        return orders

    def is_busy(self, trainer: str) -> bool:
        return trainer in self._holds

    def _is_open(self, hold: _Hold) -> bool:
        return self._open.get(hold.deal.task.index) is hold.deal.task

    def _forget(self, steady: set[str], membership: Membership) -> None:
        """`steady` are the trainers that have been at work since the last call."""
        for trainer in [each for each in self._holds if each not in steady]:
            if not self._is_open(self._holds[trainer]):
                del self._holds[trainer]
        for notes in (*self._batch_seconds.values(), self._resting):
            for trainer in [each for each in notes if not membership.is_live(each)]:
                del notes[trainer]

    def _repeat(self, working: list[str], now: float) -> list[Outgoing]:
        due = [(each, self._holds[each]) for each in working if each in self._holds]
        due = [(trainer, hold) for trainer, hold in due if now - hold.sent >= RESEND_SECONDS]
        for _, hold in due:
            hold.sent = now
        return [Outgoing(trainer, hold.deal) for trainer, hold in due]

    def _starts(self, working: set[str], membership: Membership) -> dict[int, list[float]]:
        """When each open task was given to those of its holders who still work on it."""
        starts: dict[int, list[float]] = {}
        deaths: dict[int, list[str]] = {}
        for trainer, hold in self._holds.items():
            if not self._is_open(hold):
                continue
            if trainer in working:
                starts.setdefault(hold.deal.task.index, []).append(hold.since)
            elif death := _death(trainer, membership):
                deaths.setdefault(hold.deal.task.index, []).append(death)
        for index, causes in deaths.items():
            if len(causes) >= MOST_DEATHS:
                raise JobError(
                    f"{len(causes)} trainers crashed while computing {self._open[index]}; the last "
                    f"{causes[-1]}. "
                    "Their logs may say more. SIGKILL often means too little memory, and SIGSEGV that the "
                    "recipe writes to a parameter."
                )
        return starts

    def _give(self, trainer: str, task: Task, now: float) -> Outgoing:
        self._serial += 1
        deal = Deal(plan=self._plan, coordinator=self._coordinator, serial=self._serial, task=task)
        self._holds[trainer] = _Hold(deal, since=now, sent=now)
        return Outgoing(trainer, deal)


def _overdue(tasks: list[Task], starts: dict[int, list[float]], pace: float, now: float) -> Task | None:
    """The first that a trainer of this pace would have finished by now. Each repeat raises the patience."""
    for task in tasks:
        given, patience = starts[task.index], 1.5 * pace * _size(task) + 0.1
        if now - max(given) > patience * len(given) ** 2:
            return task
    return None


def _size(task: Task) -> int:
    return len(task.batches) or 1


def _death(trainer: str, membership: Membership) -> str | None:
    if left := membership.departure(trainer):
        return left.crash
    return "vanished" if membership.silence(trainer) > _DEAD_SECONDS else None
