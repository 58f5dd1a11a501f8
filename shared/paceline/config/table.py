"""A sparse table's settings: `[tables.NAME]` in a job file, and the keywords of `create_sparse_table`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from paceline.base.errors import suggest
from paceline.base.user_code import names_code
from paceline.config.section import Section
from paceline.storage.urls import anchor

PARTITIONS = 256
"""Keys hash to this many partitions, and a shard holds whole ones. It is part of the stored format."""

RULE_SETTINGS = {
    "sgd": {"weight_decay"},
    "adagrad": {"weight_decay", "eps", "initial_accumulator_value"},
    "rowwise_adagrad": {"weight_decay", "eps", "initial_accumulator_value"},
    "adam": {"weight_decay", "eps", "betas"},
    "sum": set(),
    "ftrl": {"eps", "l1", "l2"},
}
"""The built-in rules, and what each takes beside `lr`."""

LIMITS = ("max_bytes", "memory_bytes")
"""The settings that change no result, and so may change during a run."""
_Beta = Annotated[float, Field(ge=0, lt=1)]


def check_table_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
        raise ValueError(f"a table's name is up to 64 letters, digits, '_' and '-', not {name!r}")
    return name


TableName = Annotated[str, AfterValidator(check_table_name)]


class TableConfig(Section):
    dim: int = Field(ge=1, le=65536)
    optimizer: str = "rowwise_adagrad"
    """A built-in rule, or "my_file.py:MyRule"."""
    lr: NonNegativeFloat = 0.05
    weight_decay: NonNegativeFloat | None = None
    eps: float | None = Field(default=None, ge=1e-30)
    initial_accumulator_value: NonNegativeFloat | None = None
    betas: tuple[_Beta, _Beta] | None = None
    l1: NonNegativeFloat | None = None
    l2: NonNegativeFloat | None = None
    options: dict[str, Any] | None = None
    """For a user's rule."""
    init: Literal["uniform", "normal", "zeros"] = "uniform"
    init_scale: NonNegativeFloat = 0.01
    init_from: str | None = None
    """In a job, a table's file whose rows it starts with."""
    dtype: Literal["float32", "float16"] = "float32"
    seed: int = Field(default=0, ge=0, lt=2**63)
    bounds: tuple[float, float] | None = None
    admission: float = Field(default=1, gt=0, le=2**24)
    """A key gets its row at this many shows or, below 1, with this chance at each show."""
    max_rows: PositiveInt | None = None
    max_bytes: PositiveInt | None = None
    memory_bytes: PositiveInt | None = None
    """Beyond this, the rows that are shown least lie on disk."""
    shrink_every: PositiveInt | None = None
    shrink_threshold: float = 0.8
    shrink_decay: float = Field(default=0.98, ge=0, le=1)
    max_unseen: int | None = Field(default=None, ge=1, lt=65535)
    """A shrink removes the rows that no push has touched since this many shrinks ago."""

    @property
    def has_own_rule(self) -> bool:
        return self.optimizer not in RULE_SETTINGS

    @field_validator("optimizer")
    @classmethod
    def _check_optimizer(cls, name: str) -> str:
        if name.lower() in RULE_SETTINGS:
            return name.lower()
        if not names_code(name):
            choice = suggest(name, RULE_SETTINGS)
            raise ValueError(f'unknown optimizer {name!r}. {choice} Name your own as "my_file.py:MyRule".')
        return name

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in sorted(foreign_to(self.optimizer)):
            if getattr(self, key) is not None:
                raise ValueError(f"{self.optimizer} takes no {key}")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError(f"bounds are [lowest, highest], not {list(self.bounds)}")
        if self.admission > 1 and self.admission % 1:
            raise ValueError(
                f"admission is a whole count of shows, or a chance below 1, not {self.admission}"
            )
        if self.max_rows and self.max_rows < PARTITIONS:
            raise ValueError(
                f"max_rows must be at least {PARTITIONS}, a row for each of a table's partitions"
            )
        return self


def _check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The recipe may choose the size and the rule, so here any will do that take these settings."""
    stand_ins = {
        "dim": 1,
        "optimizer": "adam"
        if "betas" in settings
        else "ftrl"
        if settings.keys() & {"l1", "l2"}
        else "adagrad",
    }
    return TableConfig.parse(stand_ins | settings).model_dump(mode="json", include=set(settings))


TableSettings = Annotated[dict[str, Any], AfterValidator(_check_settings)]
"""`[tables.NAME]` as it is written. It overrides what the recipe sets, which may include `dim`."""


def foreign_to(optimizer: str) -> set[str]:
    """The settings that only other rules take."""
    return {"options"}.union(*RULE_SETTINGS.values()) - RULE_SETTINGS.get(optimizer, {"options"})


def anchor_rule(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A table's settings, with its files found from `folder`."""
    if isinstance(file := settings.get("init_from"), str):
        settings = {**settings, "init_from": anchor(file, folder)}
    rule = str(settings.get("optimizer"))
    return {**settings, "optimizer": anchor(rule, folder)} if names_code(rule) else settings
