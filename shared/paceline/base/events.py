"""What the user is told about a job. In the coordinator, events also reach the launcher and the dashboard."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

log = logging.getLogger(__name__)

EventKind = Literal["checkpoint", "rollback", "resume", "kill", "join", "leave", "warning"]


@dataclass(frozen=True)
class Event:
    text: str
    kind: EventKind | None = None
    """The dashboard lists those that have one."""
    step: int | None = None
    """By default, the step that the job is at."""
    member: str | None = None


_subscribers: list[Callable[[Event], None]] = []


def announce(event: Event, log: logging.Logger = log) -> None:
    """Log it, and pass it to this process's subscribers, on the calling thread."""
    # A file's name may hold bytes that are not UTF-8.
    event = replace(event, text=event.text.encode(errors="backslashreplace").decode())
    log.log(logging.WARNING if event.kind in ("warning", "kill") else logging.INFO, "%s", event.text)
    for subscriber in tuple(_subscribers):
        subscriber(event)


def warn(text: str, log: logging.Logger = log) -> None:
    announce(Event(text, "warning"), log)


@contextmanager
def subscribed(subscriber: Callable[[Event], None]) -> Iterator[None]:
    _subscribers.append(subscriber)
    try:
        yield
    finally:
        _subscribers.remove(subscriber)
