"""A job's logs as one series of lines: from its run folder, merged by time, or from its scheduler."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime

from paceline.base.errors import InputError, suggest
from paceline.checkpoint.run_folder import LOGS
from paceline.storage.folder import Folder

log = logging.getLogger(__name__)

_STAMP = re.compile(r'(?:\{"time": ")?(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d[,.]\d{3}(?:\+00:00)?)')
_FOLLOW_SECONDS = 0.25
_FETCH_SECONDS = 2.0
_FETCH_LINES = 2000


def folder_lines(files: Folder, prefix: str, goes_on: Callable[[], bool]) -> Iterator[str]:
    names = [name.removesuffix(".log") for name in files.names(LOGS)]
    if not names:
        raise InputError(
            f"{files.location} has no logs; services that were started by hand log to their own output"
        )
    if not any(name.startswith(prefix) for name in names):
        raise InputError(f"there is no log of {prefix!r}. {suggest(prefix, names)}")
    offsets: dict[str, int] = {}
    while True:
        is_last = not goes_on()
        wanted = [name for name in files.names(LOGS) if name.startswith(prefix)]
        lines = [line for name in wanted for line in _new_lines(files, name, offsets)]
        yield from (text for _, text in sorted(lines, key=lambda line: line[0]))
        if is_last:
            return
        time.sleep(_FOLLOW_SECONDS)


def scheduler_lines(
    fetch: Callable[[int | None], dict[str, list[str]]], goes_on: Callable[[], bool]
) -> Iterator[str]:
    """Not every scheduler has a cursor, so each node's last lines are fetched again and again."""
    seen: dict[str, list[str]] = {}
    while True:
        is_last = not goes_on()
        for node, lines in fetch(_FETCH_LINES if seen else None).items():
            fresh = unseen(seen.get(node, []), lines)
            if seen.get(node) and len(fresh) >= _FETCH_LINES:
                log.warning(
                    "lines of %s are missing here: it writes faster than they are fetched", node or "the job"
                )
            seen[node] = lines[-_FETCH_LINES:] or seen.get(node, [])
            yield from (f"[{node}] {line}" if node else line for line in fresh)
        if is_last:
            return
        time.sleep(_FETCH_SECONDS)


def unseen(before: list[str], now: list[str]) -> list[str]:
    """Both are the ends of one growing log. Returns what follows the longest overlap."""
    for end in range(len(now) if before else 0, 0, -1):
        length = min(end, len(before))
        if now[end - 1] == before[-1] and now[end - length : end] == before[-length:]:
            return now[end:]
    return now


def _new_lines(files: Folder, name: str, offsets: dict[str, int]) -> Iterator[tuple[float, str]]:
    """Whole lines with their times. One that has none, as in a traceback, goes with the one before it."""
    start, stamp = offsets.get(name, 0), 0.0
    # The last byte is read again, since an empty range costs an object store two requests.
    data = (files.read(f"{LOGS}/{name}", start - 1 if start else None) or b"")[1 if start else 0 :]
    whole = data[: data.rfind(b"\n") + 1]
    offsets[name] = start + len(whole)
    for line in whole.decode(errors="replace").splitlines():
        if found := _STAMP.match(line):
            with suppress(ValueError):  # A recipe may print anything.
                stamp = datetime.fromisoformat(found[1]).timestamp()  # Text has local time, and JSON UTC.
        yield stamp, line if found else f"[{name.removesuffix('.log')}] {line}"
