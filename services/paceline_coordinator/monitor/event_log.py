"""Decides what becomes an event. No I/O.

Members that gather before the first step are no news. One that is gone is a kill if it crashed, or if it has
been silent for a while, which is all that is known of a crash where no launcher reports it.
"""

import re
from collections import Counter
from collections.abc import Iterable

from paceline.bus.membership import Membership
from paceline.dashboard.events import EventKind, RunEvent
from paceline.wire.messages.members import Left

_KEPT_OF_A_KIND = 200
_LOST_SECONDS = 5.0
_LONGEST_TEXT = 500
_NEARBY = 10


class EventLog:
    def __init__(self) -> None:
        self.events: list[RunEvent] = []
        self.counts: Counter[EventKind] = Counter()
        """Of the events that this coordinator has made."""
        self._present: set[str] = set()
        self._lost: set[str] = set()

    def restore(self, earlier: Iterable[RunEvent]) -> None:
        self.events[:0] = earlier

    def add(self, kind: EventKind, text: str, step: int, now: float, member: str | None = None) -> None:
        text = text[:_LONGEST_TEXT]
        if same := next(
            (event for event in self.events[-_NEARBY:] if (event.step, event.text) == (step, text)), None
        ):
            if kind == "warning":
                return
            if same.kind == "warning":  # The coordinator warns of a shard's death too.
                self.events.remove(same)
        alike = [event for event in self.events if event.kind == kind]
        if len(alike) >= _KEPT_OF_A_KIND:
            self.events.remove(alike[0])
        self.counts[kind] += 1
        self.events.append(RunEvent(kind=kind, time=now, step=step, text=text, member=member))

    def add_departure(self, left: Left, step: int, now: float) -> None:
        """Once for each member, though two coordinators may hear of it."""
        if not any(event.member == left.member and event.kind in ("kill", "leave") for event in self.events):
            text = f"{left.member} {left.crash or 'left'}"
            self.add("kill" if left.crash else "leave", text, step, now, left.member)

    def observe(self, membership: Membership, step: int, now: float, is_training: bool) -> None:
        for member in sorted(self._present):
            if left := membership.departure(member):
                self._present.remove(member)
                self.add_departure(left, step, now)
            elif membership.silence(member) > _LOST_SECONDS:
                self._present.remove(member)
                self._lost.add(member)
                self.add("kill", f"{member} fell silent", step, now, member)
        for beat in membership.live():
            if beat.ready and beat.member not in self._present:
                self._present.add(beat.member)
                if is_training:
                    verb = "is back" if beat.member in self._lost else "joined"
                    self.add("join", f"{beat.member} {verb}", step, now, beat.member)

    def restarts(self, members: Iterable[str]) -> dict[str, int]:
        """How many have been killed in the place of each."""
        killed = {event.member for event in self.events if event.kind == "kill" and event.member}
        places = Counter(map(_place, killed))
        return {member: places[_place(member)] - (member in killed) for member in members}


def _place(member: str) -> str:
    """Its id without the random part, such as trainer-1."""
    return re.sub(r"-[0-9a-f]{6}$", "", member)
