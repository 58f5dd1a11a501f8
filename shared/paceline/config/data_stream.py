"""The `[data]` keys of endless data."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat

from paceline.base.url_secrets import conceal
from paceline.config.section import Section


class StreamKeys(Section):
    stream: str | None = Field(default=None, min_length=1)
    """The name of a Redis stream."""
    stream_url: Annotated[str, AfterValidator(conceal)] | None = None
    """Its server. By default, PACELINE_REDIS_URL."""
    stream_start: Literal["oldest", "newest"] | None = None
    follow: Literal[True] | None = None
    """Says that `path` is a folder into which files keep arriving, or a `Source` that has `poll`."""
    stream_delay: PositiveFloat | None = None
    """How many seconds a record waits for its step to fill."""

    @property
    def is_endless(self) -> bool:
        return bool(self.stream or self.follow)
