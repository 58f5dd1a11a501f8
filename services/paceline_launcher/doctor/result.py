"""The result of one check. Unless all is well, its text ends with what to do."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    status: Literal["ok", "warning", "failed"]
    """With a warning a job runs, but slower or less safely than it could."""
    text: str
