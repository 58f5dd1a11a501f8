"""Which window of time to ask the members about, and what they answered. No I/O.

A window runs from the end of one step to the end of a later one, so that it cuts no step in two. One in
which the job was recovering from a fault says nothing about its settings, and is left out.
"""

from collections import deque

from paceline.dashboard.time_usage import MemberTime, TimeUsage
from paceline.dashboard.trace import MOST_STEPS, StepEnd

_RECENT_SECONDS = 8.0


class UsageWindows:
    def __init__(self) -> None:
        self.ends: deque[StepEnd] = deque(maxlen=MOST_STEPS + 1)
        self.whole = TimeUsage()
        self._recent: deque[TimeUsage] = deque()
        self._start: StepEnd | None = None
        self._calm_since = 0.0

    @property
    def is_timing(self) -> bool:
        return self._start is not None

    @property
    def recent(self) -> TimeUsage:
        return TimeUsage.total(self._recent)

    def start_anew(self, now: float) -> None:
        self._start, self._calm_since = None, now

    def observe(self, end: StepEnd) -> None:
        if self.ends and end.step <= self.ends[-1].step:
            self.ends.clear()
            self._start = None
        self.ends.append(end)
        if self._start is None and end.time >= self._calm_since:
            self._start = end

    def next_window(self) -> tuple[StepEnd, StepEnd] | None:
        if self._start is None or self.ends[-1].time <= self._start.time:
            return None
        start, self._start = self._start, self.ends[-1]
        return start, self._start

    def add(self, start: StepEnd, end: StepEnd, accounts: dict[str, MemberTime]) -> None:
        usage_times = TimeUsage(
            end.time - start.time, end.step - start.step, end.batches - start.batches, accounts
        )
        self.whole.add(usage_times)
        self._recent.append(usage_times)
        while sum(each.seconds for each in self._recent) - self._recent[0].seconds >= _RECENT_SECONDS:
            self._recent.popleft()
