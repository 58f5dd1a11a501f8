"""The errors that a user is meant to read. Each names its cause and, where there is one, the fix."""

from collections.abc import Iterable
from difflib import get_close_matches

from paceline.base.terminal import printable
from paceline.base.url_secrets import redact


class PacelineError(Exception):
    """An error that a restart cannot mend. Commands print it without a traceback."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(redact(super().__str__()))


class InputError(PacelineError, ValueError):
    """The input or the settings are wrong."""

    exit_status = 2


class JobError(PacelineError):
    """The job failed although its settings were accepted."""


class BadBatch(JobError):
    """A job has failed at a batch, and could go on without it."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


class MessageError(Exception):
    """A message is malformed, oversized or out of place. Its receiver counts it and lives on."""


def error_for(exit_status: int, message: str) -> PacelineError:
    """Rebuild an error that was raised in another process."""
    return InputError(message) if exit_status == InputError.exit_status else JobError(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    known = sorted(choices)
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(known)}."


class PeerFault(OSError):
    """Raised within a user's code, for a fault of the network or of another process."""
