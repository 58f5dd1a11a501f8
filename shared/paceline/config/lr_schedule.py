"""Learning-rate schedules: those of a job's `[optimizer]`, and those of a standalone table."""

import math
from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from paceline.config.section import Section


def scheduled_factor(
    name: str,
    step: int,
    *,
    warmup_steps: int = 0,
    decay_steps: int | None = None,
    min_lr_ratio: float = 0.0,
    gamma: float = 0.0,
    d_model: int = 1,
) -> float:
    """What the learning rate is multiplied by. A job's first step is 1, and a table's is 0."""
    match name:
        case "exponential":
            return gamma**step
        case "natural_exponential":
            return math.exp(-gamma * step)
        case "inverse_time":
            return 1 / (1 + gamma * step)
        case "noam":
            step = max(step, 1)
            return min(1.0, math.pow(step / warmup_steps, 1.5)) / math.sqrt(d_model * step)
    if step <= warmup_steps:
        return step / warmup_steps
    if name == "constant" or decay_steps is None:
        return 1.0
    passed = min((step - 1 - warmup_steps) / max(decay_steps - warmup_steps, 1), 1.0)
    left = (1 + math.cos(math.pi * passed)) / 2 if name == "cosine" else 1 - passed
    return min_lr_ratio + (1 - min_lr_ratio) * left


class TableSchedule(Section):
    """What a table's learning rate is multiplied by, at each global step."""

    name: Literal["exponential", "natural_exponential", "inverse_time", "noam"]
    gamma: NonNegativeFloat | None = None
    d_model: PositiveInt | None = None
    warmup_steps: PositiveInt | None = None

    def factor(self, step: int) -> float:
        settings = {key: value for key, value in vars(self).items() if value is not None}
        return scheduled_factor(step=step, **settings)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        taken = {"d_model", "warmup_steps"} if self.name == "noam" else {"gamma"}
        if self.model_dump(exclude={"name"}, exclude_none=True).keys() != taken:
            raise ValueError(f"the schedule {self.name} takes {' and '.join(sorted(taken))}")
        if self.name == "exponential" and (self.gamma or 0) > 1:
            raise ValueError(f"an exponential schedule's gamma is at most 1, not {self.gamma}")
        return self
