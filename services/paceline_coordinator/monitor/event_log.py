"""Decides what becomes an event. No I/O.

Members that gather before the first step are no news. One that is gone is a kill if it crashed, or if it has
been silent for a while, which is all that is known of a crash where no launcher reports it.
A member goes only once, though several may report it, and a cause that is learnt later is a warning. A
warning is listed once for a step.
"""

import re
from collections import Counter
from collections.abc import Iterable

from paceline.base.events import Event, EventKind
from paceline.bus.membership import Membership
from paceline.dashboard.events import RunEvent
from paceline_coordinator.protocol.actions import departure_event

_KEPT_OF_A_KIND = 200
_LOST_SECONDS = 5.0
_LONGEST_TEXT = 500
_DEPARTURES: tuple[EventKind, ...] = ("kill", "leave")


class EventLog:
    def __init__(self) -> None:
        self.events: list[RunEvent] = []
        self.counts: Counter[EventKind] = Counter()
        """Of the events that this coordinator has made."""
        self._present: set[str] = set()
        self._lost: set[str] = set()

    def restore(self, earlier: Iterable[RunEvent]) -> None:
        self.events[:0] = earlier

    def add(self, event: Event, step: int, now: float) -> None:
        """`step` is the one that the job is at."""
        if not event.kind:
            return
        step, text = step if event.step is None else event.step, event.text[:_LONGEST_TEXT]
        new = RunEvent(kind=event.kind, time=now, step=step, text=text, member=event.member)
        last = next((each for each in reversed(self.events) if each.member == new.member), None)
        if new.kind in _DEPARTURES and last and last.kind in _DEPARTURES:
            if last.text == text:
                return
            new = RunEvent(kind="warning", time=now, step=step, text=text)
        if new.kind == "warning" and any((each.step, each.text) == (step, text) for each in self.events):
            return
        alike = [each for each in self.events if each.kind == new.kind]
        if len(alike) >= _KEPT_OF_A_KIND:
            self.events.remove(alike[0])
        self.counts[new.kind] += 1
        self.events.append(new)

    def observe(self, membership: Membership, step: int, now: float, is_training: bool) -> None:
        for member in sorted(self._present):
            if left := membership.departure(member):
                self._present.remove(member)
                self.add(departure_event(left), step, now)
            elif membership.silence(member) > _LOST_SECONDS:
                self._present.remove(member)
                self._lost.add(member)
                self.add(Event(f"{member} fell silent", "kill", member=member), step, now)
        for beat in membership.live():
            if beat.ready and beat.member not in self._present:
                self._present.add(beat.member)
                if is_training:
                    verb = "is back" if beat.member in self._lost else "joined"
                    self.add(Event(f"{beat.member} {verb}", "join", member=beat.member), step, now)

    def restarts(self, members: Iterable[str]) -> dict[str, int]:
        """How many have been killed in the place of each."""
        killed = {event.member for event in self.events if event.kind == "kill" and event.member}
        places = Counter(map(_place, killed))
        return {member: places[_place(member)] - (member in killed) for member in members}


def _place(member: str) -> str:
    """Its id without the random part, such as trainer-1."""
    return re.sub(r"-[0-9a-f]{6}$", "", member)
