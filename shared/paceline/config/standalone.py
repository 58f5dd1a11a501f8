"""Settings that only `ParamClient` takes: those of a dense table."""

from typing import Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from paceline.base.values import Json
from paceline.config.optimizer import OptimizerConfig
from paceline.config.section import Section
from paceline.config.tensor_spec import ELEMENT_WISE, TensorSpec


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
