"""Calls to a scheduler: through its own command, and again while it, or the run folder, does not answer."""

import logging
import os
import random
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from paceline.base.errors import InputError
from paceline.launch.backends.base import Unanswered

log = logging.getLogger(__name__)
T = TypeVar("T")

TRIES = 6
CALL_SECONDS = 120
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0


def patiently(call: Callable[[], T], tries: float) -> T:
    """Call until there is an answer, with growing pauses. Raises the last try's Unanswered."""
    pauses = _pauses()
    while True:
        try:
            return call()
        except Unanswered as error:
            if (tries := tries - 1) <= 0:
                raise
            seconds = max(next(pauses), error.retry_after)
            log.warning("%s (asking again in %.1f s)", error, seconds)
        time.sleep(seconds)


def look_for(look: Callable[[], T | None], tries: int = TRIES) -> T | None:
    """A scheduler may miss a job that it has, so None is believed only from the last try."""
    for pause in islice(_pauses(), tries - 1):
        if found := look():
            return found
        time.sleep(pause)
    return look()


@contextmanager
def reaching(folder: str) -> Iterator[None]:
    """A run folder that is out of reach, as a store may be for a moment, is like a silent scheduler."""
    try:
        yield
    except PermissionError as error:
        raise InputError(f"cannot use {folder}: {error}") from None
    except OSError as error:
        raise Unanswered(f"cannot reach {folder}: {error}") from None


def _pauses() -> Iterator[float]:
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield pause * random.uniform(0.75, 1.25)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


@dataclass(frozen=True)
class Tool:
    """A scheduler's command. No shell comes between, so each argument stays what it is."""

    program: str
    how_to_get: str
    outages: str
    """A pattern for the errors that say nothing about the request itself."""
    filters: tuple[str, ...] = ()
    """The prefixes of variables by which a user narrows what it sees. They would hide the job."""

    def __call__(
        self,
        *arguments: str,
        stdin: str = "",
        environment: Mapping[str, str] | None = None,
        seconds: float = CALL_SECONDS,
        with_errors: bool = False,
    ) -> str:
        """Returns its output. A refusal is an InputError."""
        given = os.environ if environment is None else environment
        try:
            result = subprocess.run(
                [self.program, *arguments],
                input=stdin.encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if with_errors else subprocess.PIPE,
                env={name: value for name, value in given.items() if not name.startswith(self.filters)},
                timeout=seconds,
            )
        except (FileNotFoundError, PermissionError):
            raise InputError(f"there is no `{self.program}` command here. {self.how_to_get}") from None
        except subprocess.TimeoutExpired:
            raise Unanswered(f"{self.program} gave no answer in {seconds:.0f} s") from None
        if result.returncode == 0:
            return result.stdout.decode(errors="replace")
        said = (result.stderr or result.stdout).decode(errors="replace").strip()[-2000:]
        if result.returncode < 0 or re.search(self.outages, said, re.IGNORECASE):
            raise Unanswered(f"{self.program} got no answer: {said or 'it was killed'}")
        raise InputError(f"{self.program} refused: {said}")
