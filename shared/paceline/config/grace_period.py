"""How long a job that is told to stop has for its checkpoint. `launch.grace_seconds` sets the figure."""

GRACE_SECONDS = 330
"""From SIGTERM to SIGKILL."""
_SHUTDOWN_SECONDS = 30


def checkpoint_seconds(grace_seconds: float) -> float:
    """The rest is for the summary, and for dismissing the other nodes."""
    return max(grace_seconds - _SHUTDOWN_SECONDS, 0.9 * grace_seconds)
