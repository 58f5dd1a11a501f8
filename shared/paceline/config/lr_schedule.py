"""Learning-rate schedules: those of a job's `[optimizer]`, and those of a standalone table."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from paceline.base.errors import InputError
from paceline.base.user_code import load_function
from paceline.config.section import Section

STABLE_SHARE = 0.8
"""Of a run under "wsd", unless it says where its decay starts."""

_own_schedules: dict[str, Callable[[int, int], Any]] = {}


def allow_own_schedule(spec: str) -> None:
    """The one that this process's job names. A message can choose it, and loads no code."""
    _own_schedules[Path(spec).name] = load_function(spec, "optimizer.schedule")


def own_factor(spec: str, step: int, total: int) -> float:
    call = f"optimizer.schedule: {Path(spec).name}({step}, {total})"
    try:
        factor = float(_own_schedules[Path(spec).name](step, total))
    except Exception as error:
        raise InputError(f"{call} raised {type(error).__name__}: {error}") from None
    if not 0 <= factor < math.inf:
        raise InputError(f"{call} gave {factor}, and a learning rate's factor is a number from 0 up")
    return factor


def scheduled_factor(
    name: str,
    step: int,
    *,
    warmup_steps: int = 0,
    decay_steps: float | None = None,
    decay_start: int | None = None,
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
    start: float = warmup_steps
    if name == "wsd":
        start = max(start, round(STABLE_SHARE * decay_steps) if decay_start is None else decay_start)
    passed = min(max(step - 1 - start, 0) / max(decay_steps - start, 1), 1.0)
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
