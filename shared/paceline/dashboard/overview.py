"""overview.json: a run's current state. Its coordinator rewrites it, and it stays when the run has ended."""

from pydantic import BaseModel

from paceline.base.values import Json
from paceline.checkpoint.json_file import Document
from paceline.checkpoint.launch_record import MemberStatus, State
from paceline.checkpoint.run_folder import OVERVIEW, RunFolder
from paceline.dashboard.bottleneck import Bottleneck
from paceline.wire.messages.members import TableShare


class ServiceView(BaseModel):
    service: str
    replicas: int
    wanted: int | None = None
    """As its launcher was last asked."""
    rate: float | None = None
    """Units a second, of all replicas together."""
    unit: str
    busy: float | None = None
    queue: int | None = None
    """The work that waits for it."""


class MemberView(MemberStatus):
    restarts: int = 0
    memory: int | None = None
    busy: float | None = None


class Overview(Document):
    IS_EXPENDABLE = True

    time: float = 0.0
    state: State = "pending"
    error: str | None = None
    dashboard: str | None = None
    mode: str | None = None
    step: int = 0
    steps: int | None = None
    epoch: int = 0
    epochs: int | None = None
    loss: float | None = None
    validation: dict[str, float | None] | None = None
    seconds: float = 0.0
    seconds_left: float | None = None
    stalled_seconds: float | None = None
    """Since the last step, if that is unusually long ago."""
    throughput: float | None = None
    unit: str = "batches"
    notice: str | None = None
    """What the coordinator has said since the last step."""
    waiting_for: str | None = None
    """The member or the service without which no step can be made, while it is away."""
    bottleneck: Bottleneck | None = None
    stages: tuple[ServiceView, ...] = ()
    members: tuple[MemberView, ...] = ()
    tables: tuple[TableShare, ...] = ()
    skipped_records: int = 0
    bad_records: tuple[Json, ...] = ()
    audited_batches: int = 0
    disagreements: tuple[Json, ...] = ()
    waves: int | None = None
    copies: int = 1
    records: int | None = None
    seconds_behind: float | None = None
    is_watched: bool = False
    """Whether a page has been open lately."""
    last_mark: float | None = None
    """The time of the newest event."""


def read_overview(folder: RunFolder) -> Overview:
    return folder.read(Overview, OVERVIEW) or Overview()
