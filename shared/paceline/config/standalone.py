"""Settings that only `ParamClient` takes: a dense table's, and a schedule over the global step."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from paceline.base.values import Json
from paceline.config.optimizer import ELEMENT_WISE, OptimizerConfig
from paceline.config.section import Section
from paceline.config.tensor_spec import TensorSpec


class DenseConfig(Section):
    size: PositiveInt
    """How many float32 it holds."""
    optimizer: str = "sgd"
    """A class of torch.optim, or "sum", which adds what is pushed."""
    arguments: Json = Field(default_factory=dict)

    def tensor(self, name: str) -> TensorSpec:
        """A sum is gradient ascent at the rate 1."""
        arguments = {"lr": 1.0, "maximize": True} if self.optimizer == "sum" else self.arguments
        return TensorSpec(name=f"dense/{name}", dtype="float32", shape=(self.size,), optimizer=arguments)

    @property
    def torch_optimizer(self) -> str:
        return "sgd" if self.optimizer == "sum" else self.optimizer

    @field_validator("optimizer")
    @classmethod
    def _check_optimizer(cls, name: str) -> str:
        if name.lower() != "sum" and OptimizerConfig.parse({"name": name}).name not in ELEMENT_WISE:
            raise ValueError(f"{name} cannot be cut across shards. Choose from: {', '.join(ELEMENT_WISE)}.")
        return name.lower()

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if self.optimizer == "sum" and self.arguments:
            raise ValueError(f"sum takes no {next(iter(self.arguments))}")
        return self


class Schedule(Section):
    """What a table's learning rate is multiplied by, at each global step."""

    name: Literal["exponential", "natural_exponential", "inverse_time", "noam"]
    gamma: NonNegativeFloat | None = None
    d_model: PositiveInt | None = None
    warmup_steps: PositiveInt | None = None

    def factor(self, step: int) -> float:
        gamma, warmup = self.gamma or 0.0, self.warmup_steps or 1
        match self.name:
            case "exponential":
                return gamma**step
            case "natural_exponential":
                return math.exp(-gamma * step)
            case "inverse_time":
                return 1 / (1 + gamma * step)
        step = max(step, 1)
        return min(1.0, math.pow(step / warmup, 1.5)) / math.sqrt((self.d_model or 1) * step)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        taken = {"d_model", "warmup_steps"} if self.name == "noam" else {"gamma"}
        if self.model_dump(exclude={"name"}, exclude_none=True).keys() != taken:
            raise ValueError(f"the schedule {self.name} takes {' and '.join(sorted(taken))}")
        if self.name == "exponential" and (self.gamma or 0) > 1:
            raise ValueError(f"an exponential schedule's gamma is at most 1, not {self.gamma}")
        return self
