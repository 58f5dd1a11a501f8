"""Who is in a job, and how the job is stopped, resized and ended."""

from typing import Literal

from pydantic import Field

from paceline.base.values import FrozenModel, ReplicaCount
from paceline.wire.message import Generation, Message

Ending = Literal["succeeded", "failed", "stopped"]


class Heartbeat(Message):
    """A member is alive. It goes to the `members` stream every 0.4 s."""

    member: str
    """The member's id, which is also the name of its inbox. No two processes ever share one."""
    service: str
    host: str
    pid: int
    ready: bool = False
    """It has finished starting, and takes work."""
    leaving: bool = False
    """It was asked to exit, and takes no new work."""
    on_trial: bool = False
    """It has yet to show that it computes the run's bits."""
    left_out: str | None = None
    """Why it gets no work."""
    generation: Generation = 0
    """The newest generation that it has seen."""
    address: str | None = None
    http: str | None = None
    """The URL under which it serves /healthz, /readyz and /metrics."""
    refused: int = 0
    """How many malformed or oversized messages it has refused."""


class Left(Message):
    """A member is gone for good. It says so itself, or its launcher does."""

    member: str
    crash: str | None = None
    """How it died, if it did not leave in good order."""


class Stop(Message):
    """Asks a launcher or a coordinator to write a checkpoint and end the job."""


class Checkpoint(Message):
    """Asks a coordinator to write a checkpoint and go on."""


class Scale(Message):
    """Asks a launcher for this many replicas of each named service. A coordinator heeds `params`."""

    replicas: dict[str, ReplicaCount]


class Finish(Message):
    """The job has ended, and the member should exit."""

    generation: Generation
    state: Ending


class Notice(Message):
    """Something that the person who runs the job should hear, on the `events` stream."""

    text: str


class AskUsage(Message):
    """Asks any member what it did between two times of Redis's clock. The answer is `Usage`."""

    since: float = 0.0
    until: float = 0.0
    detailed: bool = False
    """Whether to list each span."""


class TableShare(FrozenModel):
    """What one shard holds of a table. The dense parameters have no name, and count elements as rows."""

    name: str | None
    shard: int
    rows: int
    bytes: int


class Usage(Message):
    seconds: float = Field(ge=0, allow_inf_nan=False)
    """For how much of that time it was ready, and still remembers its spans."""
    totals: dict[str, tuple[int, float]] = Field(default_factory=dict)
    """For each kind of span: how many ended, and the seconds spent in them."""
    spans: tuple[tuple[str, int | None, float, float], ...] = ()
    """Name, step, start and seconds."""
    memory: int = 0
    inbox: int = 0
    tables: tuple[TableShare, ...] = ()
