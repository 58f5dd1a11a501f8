"""The `[train]` section. A mode passes over the keys of the others, so that `mode` alone switches."""

import re
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.section import Section

Mode = Literal["sync", "async", "geo", "allreduce"]
Device = Literal["auto", "cpu", "cuda", "mps"]

_BATCHES_ALONG_THE_WAY = 1000
_DECIDING = {"batches_per_step", "threads", "init_from", "precision", "compile", "micro_batch_size"}
_DECIDING |= {"ema_decay", "keep_best", "best_is"}
_BEST_IS = {"loss": "lowest", "perplexity": "lowest", "error": "lowest"}
_BEST_IS |= dict.fromkeys(("accuracy", "f1", "auc", "margin"), "highest")
_FOR_SCRIPTS = {"steps", "epochs", "batches_per_step", "threads", "checkpoint_every", "keep_checkpoints"}
_FOR_SCRIPTS |= {"deterministic", "audit", "portable", "accept_new_arithmetic", "skip_batches"}


def check_group_device(device: str) -> None:
    """For `allreduce`. Only a trainer knows what "auto" stands for."""
    if device == "mps":
        raise InputError('allreduce cannot run on mps. Set train.device = "cpu", or another train.mode.')


class TrainConfig(Section):
    mode: Mode = "sync"
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    tokens: PositiveInt | None = None
    batches_per_step: PositiveInt = 4
    checkpoint_every: PositiveInt | None = None
    keep_checkpoints: PositiveInt = 8
    delta_seconds: PositiveFloat | None = None
    validate_every: PositiveInt | None = None
    validation_batches: PositiveInt | None = None
    keep_best: str | None = Field(default=None, min_length=1)
    best_is: Literal["lowest", "highest"] | None = None
    patience: PositiveInt | None = None
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    init_from: str | None = None

    device: Device = "auto"
    threads: PositiveInt | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    compile: bool = False
    micro_batch_size: PositiveInt | None = None

    deterministic: bool = True
    audit: float = Field(default=0.01, ge=0, le=1)
    portable: bool = False
    accept_new_arithmetic: bool = False
    skip_batches: list[NonNegativeInt] = Field(default_factory=list)
    skip_non_finite: NonNegativeInt = 0

    max_staleness: NonNegativeInt = 16

    local_steps: PositiveInt = 50
    outer: Literal["average", "nesterov"] = "average"
    outer_lr: PositiveFloat = 0.7
    outer_momentum: float = Field(default=0.9, gt=0, lt=1)
    delta_dtype: Literal["float32", "bfloat16", "float16"] = "float32"

    parallel: Literal["ddp", "fsdp"] = "ddp"

    @property
    def validation_interval(self) -> int:
        return self.validate_every or min(max((self.steps or 5000) // 5, 10), 1000)

    @property
    def length(self) -> tuple[int | None, ...]:
        return self.steps, self.epochs, self.tokens, self.patience

    @property
    def best_direction(self) -> str | None:
        """Unless it is set, by the last word of the figure's name."""
        return self.best_is or _BEST_IS.get(re.split("[_/]", self.keep_best or "")[-1])

    def average_share(self, step: int) -> float:
        """How far the moving average goes towards a step's weights. The first values have no part in it."""
        return (1 - self.ema_decay) / (1 - self.ema_decay**step) if self.ema_decay else 0.0

    def most_held_out_batches(self, *, is_last: bool) -> int | None:
        """Unless the job says, a look along the way is brief, and the run's result covers the whole split."""
        return self.validation_batches or (None if is_last or self.keep_best else _BATCHES_ALONG_THE_WAY)

    @property
    def round_steps(self) -> int:
        """How many steps end at once."""
        return self.local_steps if self.mode == "geo" else 1

    @property
    def outer_arguments(self) -> Json:
        """Those of the SGD with which shards step in `geo` mode. Its gradient is minus the mean delta."""
        if self.outer == "average":
            return {"lr": 1.0}
        return {"lr": self.outer_lr, "momentum": self.outer_momentum, "nesterov": True}

    @property
    def trainers_hold_weights(self) -> bool:
        """Then they take the steps, and shards hold only the sparse tables."""
        return self.mode == "allreduce"

    @property
    def applies_each_batch(self) -> bool:
        """Then no trainer waits for another."""
        return self.mode == "async"

    @property
    def has_common_weights(self) -> bool:
        """Whether all the batches of a step start from the same weights."""
        return self.mode in ("sync", "allreduce")

    @property
    def shards_the_model(self) -> bool:
        return (self.mode, self.parallel) == ("allreduce", "fsdp")

    @property
    def promises_same_bits(self) -> bool:
        return self.deterministic and self.has_common_weights

    @property
    def is_audited(self) -> bool:
        return self.promises_same_bits and self.audit > 0

    def result_settings(self) -> Json:
        """`allreduce` takes the steps that `sync` takes, and so a run may change between the two."""
        own = {"async": {"max_staleness"}, "geo": {"local_steps", "outer", "delta_dtype"}}.get(
            self.mode, set()
        )
        if (self.mode, self.outer) == ("geo", "nesterov"):
            own |= {"outer_lr", "outer_momentum"}
        return self.model_dump(include=_DECIDING | own) | {"mode": self.mode if own else "sync"}

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if (self.patience or self.best_is) and not self.keep_best:
            raise ValueError('patience and best_is go with a figure to judge by, such as keep_best = "loss"')
        if self.keep_best and not self.best_direction:
            raise ValueError(f'say which {self.keep_best} is best, with best_is = "lowest" or "highest"')
        return self

    @model_validator(mode="after")
    def _check_device(self) -> Self:
        if self.trainers_hold_weights:
            check_group_device(self.device)
        if self.skip_non_finite and not self.has_common_weights:
            raise ValueError(
                f"skip_non_finite makes a step again, which {self.mode} mode cannot; use skip_batches"
            )
        if (self.tokens or self.ema_decay) and not self.has_common_weights:
            raise ValueError(f'tokens and ema_decay need mode = "sync" or "allreduce", not "{self.mode}"')
        if self.precision == "float16" and not self.has_common_weights:
            raise ValueError(
                f'{self.mode} mode has no loss scale, which float16 needs; set precision = "bfloat16"'
            )
        return self


class ScriptTrainConfig(TrainConfig):
    """It is written out with only the keys that are set, since the script decides the others."""

    mode: Mode = "allreduce"

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in sorted(
            self.model_fields_set - _FOR_SCRIPTS - ({"mode"} if self.mode == "allreduce" else set())
        ):
            raise ValueError(
                f"a script decides {key} itself. A job may set: {', '.join(sorted(_FOR_SCRIPTS))}."
            )
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, serialize: SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}
