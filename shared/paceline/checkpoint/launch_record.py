"""A launcher's record in the run folder: its hold on the folder, and the state of its job."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from paceline.bus.access import Access
from paceline.bus.membership import Membership
from paceline.checkpoint.folder_lease import FolderLease
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.grace_period import GRACE_SECONDS

State = Literal["pending", "running", "succeeded", "failed", "stopped"]

ACCESS_FILE = "access.json"


class MemberStatus(BaseModel):
    service: str
    id: str
    host: str
    pid: int
    state: Literal["starting", "ready", "leaving", "left out", "silent"] = "ready"
    refused: int = 0
    http: str | None = None


def members_of(membership: Membership) -> list[MemberStatus]:
    members = []
    for beat in membership.known():
        is_ready = beat.ready and not beat.on_trial
        state = (
            "leaving"
            if beat.leaving
            else "left out"
            if beat.left_out
            else "ready"
            if is_ready
            else "starting"
        )
        fields = {"id": beat.member, "state": state if membership.is_live(beat.member) else "silent"}
        members.append(MemberStatus.model_validate(beat.model_dump() | fields))
    return members


class Launch(FolderLease):
    IS_EXPENDABLE = True

    state: State = "pending"
    job_id: str
    private_folder: str
    batches_per_step: int
    grace_seconds: int = GRACE_SECONDS
    step: int = 0
    loss: float | None = None
    restarts: int = 0
    dashboard: str | None = None
    replicas: dict[str, int] = Field(default_factory=dict)
    members: list[MemberStatus] = Field(default_factory=list)

    def is_live(self) -> bool:
        return self.state in ("pending", "running") and super().is_live()

    def access(self) -> Access:
        """From the launcher's private folder, which only its user on its machine can read."""
        try:
            return Access.read(Path(self.private_folder, ACCESS_FILE))
        except OSError:
            return Access.from_environment(self.job_id)


def newest_launch(folder: RunFolder) -> Launch | None:
    return folder.read(Launch, folder.launches.file(folder.launches.newest()))


def live_launch(folder: RunFolder) -> Launch | None:
    launch = newest_launch(folder)
    return launch if launch and launch.is_live() else None
