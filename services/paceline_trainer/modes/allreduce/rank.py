"""What a rank does with its share of a step and of the run's state. It belongs to the recipe's thread."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.checkpoint.shard_file import Values
from paceline.model.sparse_tables import ReadRows
from paceline.tables.sparse.gradients import RowGradients
from paceline.wire.messages.shards import Apply, Position
from paceline.wire.messages.training import Figures, Task
from paceline_trainer.modes.base import TaskResult
from paceline_trainer.replica import Parts


class SparsePush(NamedTuple):
    """Gradients of sparse tables, which the shards fold as number `place` of `among`."""

    place: int
    among: int
    weight: float
    rows: dict[str, RowGradients]


class Reduced(NamedTuple):
    figures: tuple[Figures, ...]
    squares: NDArray[np.float64]
    """Of this rank's part of the step's mean gradient."""
    pushes: list[SparsePush]


class Rank(Protocol):
    position: Position

    def train(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> Reduced: ...

    def validate(self, task: Task, batches: Sequence[Parts], read: ReadRows) -> TaskResult: ...

    def run_without_gradients(self, work: Callable[[], None]) -> None: ...

    def apply(self, order: Apply) -> None: ...

    def state(self) -> Iterator[Values]:
        """Its share of a checkpoint. Only `apply` changes it, so another thread may read it meanwhile."""
