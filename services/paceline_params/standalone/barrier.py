"""One table's barriers. It has no I/O.

Its rules:
- A client is a member from its first arrival. A barrier opens when as many wait at it as are expected, less
  those that have left or are lost. Send and receive are counted apart.
- When a member is lost, every other is told so once: at once if it is waiting, and else when it next arrives.
  From then on the lost one counts as having left.
- A client that arrives when no place is free takes that of one who has left or is lost.
"""

from collections import defaultdict

from paceline.base.errors import InputError

Releases = dict[str, str | None]
"""The clients that may go on, each with the problem that it must be told, if any."""


class Barrier:
    def __init__(self) -> None:
        self._expected = 0
        self._reset()

    def arrive(self, client: str, kind: str, expected: int) -> Releases:
        if self.members and expected != self._expected:
            raise InputError(f"the other clients gave this barrier members={self._expected}, not {expected}")
        self._expected = expected
        if client not in self.members:
            if client in self._gone:
                self._gone.remove(client)
            elif self._gone and len(self.members) >= self._needed:
                self._gone.pop()
            self.members.add(client)
        self.withdraw(client)
        if kind == "leave":
            self._remove(client)
            return {client: None} | self._open()
        if client in self._unreported:
            return {client: self._unreported.pop(client)}
        self._waiting[kind].add(client)
        return self._open()

    def lose(self, client: str, why: str) -> Releases:
        self._remove(client)
        problem = f"client {client!r} {why}. It now counts as having left, so the others may go on."
        if not self.members:
            self._reset()
        elif len(self.members) > self._needed:  # Its place had been taken already.
            self._gone.discard(client)
        else:
            waiting = set().union(*self._waiting.values())
            self._waiting.clear()
            self._unreported |= dict.fromkeys(self.members - waiting, problem)
            return dict.fromkeys({client, *waiting}, problem)
        return {client: problem}

    def withdraw(self, client: str) -> None:
        for waiting in self._waiting.values():
            waiting.discard(client)

    def describe(self, kind: str) -> str:
        present = sorted(self._waiting[kind])
        return f"{len(present)} of {self._needed} had come ({', '.join(present)})"

    @property
    def _needed(self) -> int:
        return self._expected - len(self._gone)

    def _open(self) -> Releases:
        full = [kind for kind, waiting in self._waiting.items() if len(waiting) >= self._needed]
        releases: Releases = {client: None for kind in full for client in self._waiting.pop(kind)}
        if self._needed <= 0 and not self.members:
            self._reset()
        return releases

    def _remove(self, client: str) -> None:
        self.withdraw(client)
        self.members.discard(client)
        self._unreported.pop(client, None)
        self._gone.add(client)

    def _reset(self) -> None:
        self.members: set[str] = set()
        self._gone: set[str] = set()
        self._waiting: dict[str, set[str]] = defaultdict(set)
        self._unreported: dict[str, str] = {}
