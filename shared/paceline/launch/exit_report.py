"""The error that a service leaves in its `--last-words` file, for whoever would start it again."""

from contextlib import suppress
from pathlib import Path

from paceline.base.errors import MessageError, PacelineError, error_for
from paceline.wire.codec import decode
from paceline.wire.messages.errors import Failed


def read_last_words(path: Path) -> PacelineError | None:
    """None if it left none, or was killed while it wrote them."""
    with suppress(FileNotFoundError, MessageError):
        if isinstance(words := decode(path.read_bytes()), Failed):
            return error_for(words.exit_status, words.cause)
    return None
