"""Which batches of a step are computed again, by whom, and who was wrong. No I/O.

Its rules:
- Each trainer of the step has as many of its batches audited, so that none waits for the others.
- Another trainer repeats the batch. A trainer that is alone repeats its own.
- If two differ, a third decides. With no third, each of the two repeats the batch and its admission, and
  the one that fails to is wrong.
- If that does not decide either, the work itself is taken not to repeat.
"""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paceline.base.errors import JobError

LIKELY_CAUSES = (
    "Likely causes are state outside the model's buffers, such as a counter or a cache; a random generator "
    "of its own; the clock or the process's id; and a kernel that adds in any order. "
    "If the bits need not repeat, set train.deterministic = false."
)
_WARM_UP, _MEMORY = 8, 50
_SPIKE_DEVIATIONS = 8.0


class Vote(NamedTuple):
    trainer: str
    fingerprint: str


class AuditRequest(NamedTuple):
    batch: int
    with_known_batch: bool = False


class ComputedWrongly(Exception):
    def __init__(self, trainers: Sequence[str], batch: int) -> None:
        super().__init__(f"{' and '.join(trainers)} computed batch {batch} wrongly")
        self.trainers, self.batch = tuple(trainers), batch


def skip_advice(numbers: list[int], step: int, skipped: list[int], run: str = "RUN") -> str:
    named = f"batch {numbers[0]}" if len(numbers) == 1 else f"one of the batches {numbers}"
    setting = ",".join(map(str, sorted({*skipped, *numbers})))
    return (
        f"That is {named} of the run, which `paceline replay {shlex.quote(run)} --step {step}` shows. "
        f"To go on without it, give `paceline run` the setting 'train.skip_batches=[{setting}]'."
    )


def choose_batches(authors: Mapping[int, str], share: float, *, at_least_one: bool) -> list[int]:
    """Of a step's batches, by their numbers in the run."""
    by_trainer = defaultdict(list)
    for number, trainer in authors.items():
        by_trainer[trainer].append(number)
    before, after = (int(count * share / len(by_trainer)) for count in (min(authors), max(authors) + 1))
    count = len(authors) if share == 1 else max(after - before, at_least_one)
    turn = before  # So that no place in a step is always passed over.
    return [
        own[(turn + each) % len(own)] for own in by_trainer.values() for each in range(min(count, len(own)))
    ]


class SpikeDetector:
    def __init__(self) -> None:
        self._count, self._mean, self._deviation = 0, 0.0, 0.0

    def is_spike(self, value: float) -> bool:
        """Whether it is not finite, or far from the recent ones."""
        if not math.isfinite(value):
            return True
        distance, self._count = abs(value - self._mean), self._count + 1
        is_far = self._count > _WARM_UP and distance > _SPIKE_DEVIATIONS * max(
            self._deviation, abs(self._mean) / 100
        )
        weight = 1 / min(self._count, _MEMORY)
        self._mean += weight * (value - self._mean)
        self._deviation += weight * (distance - self._deviation) if self._count > 1 else 0
        return is_far


class Audit:
    def __init__(self, firsts: Mapping[int, Vote], must_vote: Collection[str] = ()) -> None:
        """`firsts` are the batches to audit, each with its first result."""
        self.votes = {number: [vote] for number, vote in firsts.items()}
        self._must_vote = must_vote

    @property
    def trainers(self) -> set[str]:
        """Those that have taken part."""
        return {vote.trainer for votes in self.votes.values() for vote in votes}

    def next_round(self, trainers: Sequence[str]) -> dict[str, AuditRequest]:
        """At most one request for each of the trainers that are at hand. None are left once all agree."""
        requests: dict[str, AuditRequest] = {}
        for number in self.votes:
            candidates, with_known_batch = self._voters_wanted(number, trainers)
            if trainer := next((each for each in candidates if each not in requests), None):
                requests[trainer] = AuditRequest(number, with_known_batch)
        absent = (each for each in trainers if each in self._must_vote and each not in self.trainers)
        return requests or {each: AuditRequest(number) for number in list(self.votes)[:1] for each in absent}

    def _voters_wanted(self, number: int, trainers: Sequence[str]) -> tuple[Sequence[str], bool]:
        votes, said = self.votes[number], defaultdict(list)
        for trainer, fingerprint in votes:
            said[trainer].append(fingerprint)
        after = trainers.index(votes[0].trainer) + 1 if votes[0].trainer in trainers else 0
        others = [each for each in (*trainers[after:], *trainers[:after]) if each not in said]
        if len(votes) == 1:
            return others or trainers, False
        if len({vote.fingerprint for vote in votes}) == 1:
            return (), False
        steady = {trainer: each[0] for trainer, each in said.items() if len(set(each)) == 1}
        for fingerprint, count in Counter(steady.values()).most_common(1):
            if count > 1:
                raise ComputedWrongly([each for each in said if steady.get(each) != fingerprint], number)
        if others and len(said) < 3:
            return others, False
        if len(said) == 2:
            if again := [each for each in said if each in trainers and len(said[each]) == 1]:
                return again, True
            if len(wrong := [each for each in said if each not in steady or len(said[each]) == 1]) == 1:
                raise ComputedWrongly(wrong, number)
        raise JobError(
            f"batch {number} gives other bits when it is computed again, on {' and '.join(said)}, and no "
            f"one trainer can be shown to be wrong. {LIKELY_CAUSES}"
        )
