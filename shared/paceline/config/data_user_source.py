"""The `[data]` key that only a user's own source has."""

from pydantic import JsonValue

from paceline.config.section import Section


class OwnSourceKeys(Section):
    source_options: dict[str, JsonValue] | None = None
    """What the class that `path` names gets as `self.options`."""
