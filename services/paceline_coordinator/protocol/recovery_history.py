"""What a recovery starts from: the point to restore, and what earlier generations have found."""

from dataclasses import dataclass, field

from paceline.base.errors import JobError, PacelineError
from paceline.base.events import Event
from paceline.checkpoint.store import CheckpointId
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Position
from paceline_coordinator.protocol.actions import Regroup

_MOST_BREAKS = 10


@dataclass(frozen=True)
class RestorePoint:
    """What new holders would load: a checkpoint, another run's weights, or nothing."""

    last_saved_step: int = 0
    checkpoint: CheckpointId | None = None
    position: Position = field(default_factory=Position)
    stored: Stored | None = None
    replaces: tuple[CheckpointId, ...] = ()
    """Later checkpoints, whose steps are to be made again."""
    note: Event | None = None
    error: PacelineError | None = None
    """Why it cannot be loaded, which is no matter if the shards have survived."""
    has_later_metrics: bool = True
    """Whether the lines of the steps after it are known without Redis."""


@dataclass
class RecoveryHistory:
    """What a coordinator keeps from one generation to the next."""

    shards_wanted: int
    ranks_expected: int = 0
    step: int | None = None
    """Where its last generation stood."""
    damaged: set[CheckpointId] = field(default_factory=set)
    _furthest_step: int = 0
    _breaks: int = 0

    def count_break(self, reason: str) -> None:
        """Steps that are repeated after a rollback are no progress."""
        if (self.step or 0) > self._furthest_step:
            self._furthest_step, self._breaks = self.step or 0, 0
        self._breaks += 1
        if self._breaks >= _MOST_BREAKS:
            raise JobError(
                f"the group has broken {_MOST_BREAKS} times while training stood still; the last time, "
                f"{reason}\nTrainers must reach each other at the addresses of their --listen."
            )


class RestoreFailed(Regroup):
    def __init__(self, checkpoint: CheckpointId, cause: str) -> None:
        super().__init__(f"the checkpoint of step {checkpoint.step} is damaged: {cause}")
        self.checkpoint, self.cause = checkpoint, cause
