"""The errors with which a call can fail although its arguments were right."""

from paceline.base.errors import JobError


class ShardRestarted(JobError):
    """A shard came back from a checkpoint, while the others kept what was pushed since."""

    table: str
    shards: tuple[int, ...]
    checkpoint: str | list[str]
    """What to give `load`, to take every shard back to it: a folder, or a base and its deltas."""
    is_seen = False
    """The program has had it from a future. Until then, every call on the table fails with it."""


class TableLost(JobError):
    """A shard restarted with no checkpoint of a table. Every call on it fails until `load` or `clear`."""

    table: str


class ShardUnreachable(JobError):
    """The timeouts and retries are spent. The call may have taken effect, but not twice."""


class BarrierBroken(JobError):
    """A member died, or the barrier's time ran out."""
