"""The updates of `geo` mode: a round is `local_steps` steps, and a task has a batch for each. No I/O."""

from itertools import zip_longest

from paceline.base.values import Json
from paceline.config.train import TrainConfig
from paceline.wire.messages.shards import Apply, Position
from paceline.wire.messages.training import Figures
from paceline_coordinator.modes.synchronous import RoundUpdates


class GeoUpdates(RoundUpdates):
    is_next_step_short = False

    @staticmethod
    def was_cut_short(position: Position, train: TrainConfig) -> bool:
        return False

    def _apply(self, norm: float, loss_scale: float) -> Apply:
        """Each trainer has clipped and scheduled its own steps."""
        return Apply(generation=self._plan.generation, position=self._position)

    def _lines(self, after: Position, tasks: list[tuple[Figures, ...]], norm: float) -> list[Json]:
        """A line for each local step, over all tasks. They share the round's time evenly."""
        at, lines = self._position, []
        seconds = (after.seconds - at.seconds) / (after.step - at.step)
        for across in zip_longest(*tasks):
            batches = [batch for batch in across if batch]
            at = Position(
                step=at.step + 1,
                epoch=after.epoch,
                batches=at.batches + len(batches),
                tokens=at.tokens + sum(batch.tokens for batch in batches),
                seconds=at.seconds + seconds,
            )
            lines.append(self._line(at, batches, None))
        return [*lines[:-1], lines[-1] | {"delta_norm": norm}]
