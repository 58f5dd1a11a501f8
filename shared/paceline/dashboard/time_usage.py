"""How the members spent their time over some steps. No I/O."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from paceline.wire.messages.members import Usage

_WITHIN_COMPUTE = ("weights", "rows", "reduce")


@dataclass
class MemberTime:
    """Of `seconds` observed, how many `times` a member entered each span, and the seconds `spent` in it."""

    service: str
    seconds: float = 0.0
    times: Counter[str] = field(default_factory=Counter)
    spent: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, service: str, usage: Usage) -> Self:
        times = Counter({name: times for name, (times, _) in usage.totals.items()})
        spent = {name: seconds for name, (_, seconds) in usage.totals.items()}
        if "compute" in spent:
            nested = sum(spent.get(name, 0.0) for name in _WITHIN_COMPUTE)
            spent["compute"] = max(spent["compute"] - nested, 0.0)
        return cls(service, usage.seconds, times, spent)

    def add(self, other: "MemberTime") -> None:
        self.seconds += other.seconds
        self.times.update(other.times)
        for name, seconds in other.spent.items():
            self.spent[name] = self.spent.get(name, 0.0) + seconds

    def share(self, *names: str) -> float:
        """The part of its time that went into these spans, or into any."""
        spent = sum(self.spent.get(name, 0.0) for name in names or self.spent)
        return min(spent / self.seconds, 1.0) if self.seconds else 0.0


@dataclass
class TimeUsage:
    seconds: float = 0.0
    steps: int = 0
    batches: int = 0
    by_member: dict[str, MemberTime] = field(default_factory=dict)

    @classmethod
    def total(cls, usages: Iterable["TimeUsage"]) -> Self:
        total = cls()
        for usage in usages:
            total.add(usage)
        return total

    def add(self, other: "TimeUsage") -> None:
        self.seconds += other.seconds
        self.steps += other.steps
        self.batches += other.batches
        for member, time in other.by_member.items():
            self.by_member.setdefault(member, MemberTime(time.service)).add(time)

    def members(self, service: str) -> dict[str, MemberTime]:
        members = self.by_member.items()
        return {name: time for name, time in members if time.service == service and time.seconds}

    def service(self, name: str) -> MemberTime:
        """The sum over the service's members."""
        total = MemberTime(name)
        for time in self.members(name).values():
            total.add(time)
        return total
