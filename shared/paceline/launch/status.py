"""Where a job stands, in the same terms on every back end."""

from dataclasses import dataclass

from paceline.base.values import Json
from paceline.checkpoint.launch_record import State


@dataclass(frozen=True, kw_only=True)
class Status:
    """Where a job stood when `Run.status` was called."""

    state: State
    """pending, running, succeeded, failed or stopped."""
    reason: str = ""
    """In the scheduler's words, or the job's own error."""
    on: str = "local"
    """Its back end."""
    id: str | None = None
    """The scheduler's id for the job."""
    url: str | None = None
    """Where to track it."""
    step: int = 0
    loss: float | None = None
    exit_status: int = 0
    """That of `paceline run`, once the job has ended."""
    summary: Json | None = None
    """Its summary.json, once there is one and this machine can read it."""

    @property
    def has_ended(self) -> bool:
        """Whether it has succeeded, failed or been stopped."""
        return self.state not in ("pending", "running")
