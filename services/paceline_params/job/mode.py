"""How a shard takes pushes in each mode of training. No I/O."""

from dataclasses import dataclass

from paceline.base.errors import MessageError
from paceline.config.train import Mode
from paceline.wire.messages.parameters import Push


@dataclass(frozen=True)
class ShardMode:
    stages_pushes: bool = False
    """Then no step is open, and each push waits for the `Apply` that names it."""
    takes_deltas: bool = False
    """Then a push is minus a change of the weights, and not a gradient."""

    def serves(self, step: int, own_step: int) -> bool:
        return self.stages_pushes or step == own_step

    def check(self, push: Push) -> None:
        if (push.version is None) == self.stages_pushes:
            raise MessageError("a push has a version in async mode, and in no other")


SHARD_MODES: dict[Mode, ShardMode] = {
    "sync": ShardMode(),
    "allreduce": ShardMode(),
    "async": ShardMode(stages_pushes=True),
    "geo": ShardMode(takes_deltas=True),
}
