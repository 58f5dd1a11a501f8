"""Between the coordinator and trainers."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from paceline.base.values import FrozenModel, Json
from paceline.config.optimizer import OptimizerConfig
from paceline.config.train import TrainConfig
from paceline.wire.array import Array
from paceline.wire.message import Generation, Message
from paceline.wire.messages.data import BatchRef
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.model import ModelIdentity, Stored
from paceline.wire.messages.shards import Endpoint


class ShardCopy(FrozenModel):
    """A further process that holds a shard. It gets every push and every `Apply`, and is not read from."""

    index: NonNegativeInt
    endpoint: Endpoint
    is_new: bool = False
    """Whether it begins this generation without the shard's state."""


class JobPlan(FrozenModel):
    """All that a trainer needs to know about a generation. Every order carries it."""

    generation: Generation
    model: ModelIdentity
    train: TrainConfig
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    transport: Literal["auto", "tcp", "bus"]
    shards: tuple[Endpoint, ...]
    copies: tuple[ShardCopy, ...] = ()
    ranks: tuple[str, ...] = ()
    """In `allreduce` mode, the trainers of the group."""
    frozen: str = ""
    """A digest of the run's frozen parameters, if it is known. A trainer that has those pulls none."""

    @property
    def holders(self) -> list[str]:
        """The members that hold a part of the run's state."""
        return [*self.owners, *(copy.endpoint.member for copy in self.copies)]

    @property
    def owners(self) -> list[str]:
        """Those of them that have each part once."""
        return [*(shard.member for shard in self.shards), *self.ranks]


class Initialize(Message):
    """Asks a trainer to write the model's first values to the shards. The answer is `Initialized`."""

    plan: JobPlan
    only: tuple[str, ...] = ()
    """If the shards have loaded the other tensors."""


class Initialized(Message):
    pass


class Task(FrozenModel):
    """Work for one trainer, on the weights after `step` steps."""

    kind: Literal["train", "audit", "validate", "sample"]
    """An audit computes a training batch again, and keeps only its figures."""
    step: NonNegativeInt
    index: NonNegativeInt
    """Its place in its step or its validation pass. In `async` mode, in the run."""
    count: NonNegativeInt = 0
    """How many tasks its step has, if they are folded together."""
    number: NonNegativeInt = 0
    """Its first batch's place in the whole run, which seeds the random state."""
    batches: tuple[BatchRef, ...] = ()
    """Only `geo` and `allreduce` give a trainer several."""
    stride: PositiveInt = 1
    """How far apart their numbers are. In `allreduce` mode a rank has one batch of each wave."""
    total: NonNegativeInt = 0
    """In `allreduce` mode, how many batches its step has."""
    loss_scale: float = 1.0
    trainer: str | None = None
    """An audit is for this one alone."""
    with_known_batch: bool = False
    """The auditor also repeats its admission. If that fails, its fingerprint is one of its own."""
    spare: bool = False
    """It does not count, and only keeps a rank in step with its group."""

    @property
    def numbers(self) -> range:
        """Of its batches, in the whole run."""
        return range(self.number, self.number + len(self.batches) * self.stride, self.stride)

    def __str__(self) -> str:
        if self.kind == "sample":
            return f"the sample after step {self.step}"
        if self.kind == "audit":
            return f"the audit of batch {self.number}"
        if self.kind == "validate":
            return f"validation batch {self.index} after step {self.step}"
        if self.count and len(self.batches) == 1:
            return f"batch {self.index} of step {self.step + 1}"
        if self.total:
            places = ", ".join(map(str, range(self.index, self.total, self.stride)))
            return f"batches {places} of step {self.step + 1}"
        last = self.number + len(self.batches) - 1
        return (
            f"batches {self.number} to {last} of the run"
            if last > self.number
            else f"batch {last} of the run"
        )


class Deal(Message):
    """Gives a trainer a task, in place of any that it has. It is repeated until `Done` or `Dropped` comes."""

    plan: JobPlan
    coordinator: str
    serial: int
    """Rises with each new deal of a generation."""
    task: Task


class Figures(FrozenModel):
    """What one batch came to."""

    weight: float = Field(ge=0, allow_inf_nan=False)
    values: dict[str, float]
    """The batch's means: `loss`, and whatever else the recipe logs or evaluates."""
    logarithms: tuple[str, ...] = ()
    """The values of which a split's figure is e to the power of their mean."""
    rankings: dict[str, Array] = Field(default_factory=dict)
    """For each AUC of a validation: a row of scores, one of labels and perhaps one of weights, in float32."""
    groups: dict[str, Array] = Field(default_factory=dict)
    """For an AUC by group, each row's group."""
    predictions: dict[str, Array] = Field(default_factory=dict)
    """For each F1 of a validation: a row of predicted classes above a row of labels, in float32."""
    tokens: int = 0
    fingerprint: str = ""
    """Of a training batch's losses, gradients and buffers."""
    is_gradient_finite: bool = True
    """Only an audit looks."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if "loss" not in self.values:
            raise ValueError("values has no loss")
        if any(
            each.dtype != "float32" or each.shape[:-1] not in ((2,), (3,))
            for each in (*self.rankings.values(), *self.predictions.values())
        ):
            raise ValueError("a ranking is two or three rows of float32")
        return self


class Sample(FrozenModel):
    suffix: Literal["txt", "png"]
    data: bytes


class Answer(Message):
    trainer: str
    generation: Generation
    serial: int


class Done(Answer):
    """The task is computed, and every shard has its gradient. A loss that is not finite is not pushed."""

    figures: tuple[Figures, ...] = ()
    """For each of the task's batches."""
    carrier: str = ""
    sample: Sample | None = None
    version: NonNegativeInt = 0
    """In `async` mode, how many batches were in the weights that it was computed on."""
    gradient_norm: float = 0.0
    """In `async` mode."""


class Dropped(Answer):
    """The task could not be finished now, and may be dealt again."""

    reason: str
    batch_gone: bool = False


class Raised(Answer):
    """The task would fail again, as when the recipe raises an exception."""

    error: Failed


class Export(Message):
    """Asks a trainer for a piece of the files that its recipe exports. The answer is `Exported`."""

    plan: JobPlan
    step: NonNegativeInt
    stored: Stored | None = None
    """The checkpoint of that step, if no shard holds the dense weights."""
    file: NonNegativeInt = 0
    offset: NonNegativeInt = 0


class Exported(Message):
    files: tuple[tuple[str, int], ...]
    """Every file's relative path and size."""
    data: bytes


class Progress(Message):
    """A step is finished. It goes to the `events` stream."""

    run: str
    line: Json
    """Its line in metrics.jsonl."""
    total_steps: int | None = None
    """From a script, whose length no job file has."""

    @field_validator("line")
    @classmethod
    def _check_line(cls, line: Json) -> Json:
        if not ({"step", "loss", "epoch", "batches", "tokens", "seconds"} <= line.keys()):
            raise ValueError("a figure is missing")
        if not all(isinstance(value, int | float) or value is None for value in line.values()):
            raise ValueError("a figure is not a number")
        return line
