"""An error that crosses from one process to another."""

from typing import Self

from paceline.base.errors import PacelineError
from paceline.wire.message import Message


class Failed(Message):
    """The answer to a request that would fail again. The asker raises it."""

    cause: str
    exit_status: int = 1

    @classmethod
    def of(cls, error: PacelineError) -> Self:
        return cls(cause=str(error).encode(errors="backslashreplace").decode(), exit_status=error.exit_status)
