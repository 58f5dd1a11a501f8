"""The loss scale of float16, by the rules of torch's GradScaler. It is part of the position. No I/O.

Losses are multiplied by it, so that small gradients do not vanish. A step whose gradient overflows is
skipped, and the scale is halved. After enough steps with no overflow it is doubled.
"""

from paceline.config.train import TrainConfig
from paceline.wire.messages.shards import Position

_FIRST = 2.0**16
_GROWTH_STEPS = 2000


def loss_scale_at(position: Position, train: TrainConfig) -> float:
    return position.loss_scale or (_FIRST if train.precision == "float16" else 1.0)


def with_next_scale(position: Position, scale: float, *, overflowed: bool) -> Position:
    steady = 0 if overflowed else position.steady_steps + 1
    scale *= 0.5 if overflowed else 2 if steady == _GROWTH_STEPS else 1
    return position.model_copy(update={"loss_scale": scale, "steady_steps": steady % _GROWTH_STEPS})
