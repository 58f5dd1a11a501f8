"""Calls to a scheduler or a run folder: what their errors mean, and retries while they do not answer."""

import logging
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import tenacity

from paceline.base.errors import InputError
from paceline.base.retries import retry_policy
from paceline.launch.backends.base import Unanswered

log = logging.getLogger(__name__)
T = TypeVar("T")

TRIES = 6
CALL_SECONDS = 120
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0


def with_retries(call: Callable[[], T], tries: float) -> T:
    """Call until there is an answer, with growing pauses. Raises the last try's Unanswered."""
    return _retrying(tries)(call)


def retry_until_found(look: Callable[[], T | None], tries: int = TRIES) -> T | None:
    """A scheduler may miss a job that it has, so None is believed only from the last try."""
    is_missing = tenacity.retry_if_result(lambda found: not found)
    return _retrying(tries, retry=is_missing, retry_error_callback=lambda _: None)(look)


def _retrying(tries: float, **changes: Any) -> tenacity.Retrying:
    policy = retry_policy(
        Unanswered,
        first_pause=FIRST_PAUSE_SECONDS,
        longest_pause=_LONGEST_PAUSE_SECONDS,
        tries=tries,
        on_failure=lambda error, _: log.warning("%s (asking again)", error),
    )
    return tenacity.Retrying(**policy | changes)


@contextmanager
def as_outage(folder: str) -> Iterator[None]:
    """A run folder that is out of reach, as a store may be for a moment, is like a silent scheduler."""
    try:
        yield
    except PermissionError as error:
        raise InputError(f"cannot use {folder}: {error}") from None
    except OSError as error:
        raise Unanswered(f"cannot reach {folder}: {error}") from None


@contextmanager
def as_input_error(out: str) -> Iterator[None]:
    """Before a job starts, a run folder that cannot be used is a mistake in its settings."""
    try:
        yield
    except OSError as error:
        raise InputError(f"out: cannot use {out} as the run folder: {error}") from None


@dataclass(frozen=True)
class Program:
    """A scheduler's command. No shell comes between, so each argument stays what it is."""

    name: str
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
                [self.name, *arguments],
                input=stdin.encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if with_errors else subprocess.PIPE,
                env={name: value for name, value in given.items() if not name.startswith(self.filters)},
                timeout=seconds,
            )
        except (FileNotFoundError, PermissionError):
            raise InputError(f"there is no `{self.name}` command here. {self.how_to_get}") from None
        except subprocess.TimeoutExpired:
            raise Unanswered(f"{self.name} gave no answer in {seconds:.0f} s") from None
        if result.returncode == 0:
            return result.stdout.decode(errors="replace")
        said = (result.stderr or result.stdout).decode(errors="replace").strip()[-2000:]
        if result.returncode < 0 or re.search(self.outages, said, re.IGNORECASE):
            raise Unanswered(f"{self.name} got no answer: {said or 'it was killed'}")
        raise InputError(f"{self.name} refused: {said}")
