"""Where a job stands, in the same terms on every back end, for programs and for `paceline status`."""

from dataclasses import dataclass, field, replace

from paceline.base.values import Json
from paceline.checkpoint.launch_record import Launch, State
from paceline.checkpoint.run_folder import Summary
from paceline.checkpoint.run_records import RunRecords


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
    validation: dict[str, float | None] | None = field(default=None, hash=False)
    """The latest validation's figures. Once the job has ended, those of its summary, if that has any."""
    exit_status: int = 0
    """That of `paceline run`, once the job has ended."""
    summary: Json | None = None
    """Its summary.json, once there is one and this machine can read it."""
    error: str | None = None
    """The error in that summary."""
    restarts: int = 0
    dashboard: str | None = None
    replicas: dict[str, int] = field(default_factory=dict, hash=False)
    members: list[Json] = field(default_factory=list, hash=False, repr=False)
    """Its processes, while it runs."""

    @property
    def has_ended(self) -> bool:
        """Whether it has succeeded, failed or been stopped."""
        return self.state not in ("pending", "running")


def recorded_status(launch: Launch | None, summary: Summary | None) -> Status:
    """With the figures of the live launcher's record, or else those of the summary."""
    status = Status(state=RunRecords(launch, summary).state(), id=launch.job_id if launch else None)
    if launch and not status.has_ended:
        shared = {"step", "loss", "restarts", "dashboard", "replicas", "members"}
        return replace(status, url=launch.dashboard, **launch.model_dump(include=shared))
    if summary:
        fields = summary.model_dump(include={"loss", "validation", "restarts", "error", "exit_status"})
        reason = summary.error or ""
        return replace(status, reason=reason, step=summary.steps, summary=summary.model_dump(), **fields)
    return replace(status, reason="its processes are gone", exit_status=1)
