"""How an error crosses from a child process to its parent: as a `Failed` message, in a file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.base.errors import MessageError, PacelineError, error_for
from paceline.wire.codec import decode, encode
from paceline.wire.messages.errors import Failed


@contextmanager
def writing_error_file(path: Path | None) -> Iterator[None]:
    """Given a path, an error in the block goes there and ends the process, and is not printed."""
    try:
        yield
    except PacelineError as error:
        if path is None:
            raise
        with suppress(OSError):
            path.write_bytes(encode(Failed.of(error)))
        sys.exit(error.exit_status)


def read_error_file(path: Path) -> PacelineError | None:
    """None if the process left no error, or was killed while it wrote one."""
    with suppress(FileNotFoundError, MessageError):
        if isinstance(failed := decode(path.read_bytes()), Failed):
            return error_for(failed.exit_status, failed.cause)
    return None
