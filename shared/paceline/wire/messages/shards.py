"""Between the coordinator and the shards. Each order is safe to repeat, and each answer stays true."""

from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from paceline.base.digest import digest
from paceline.base.values import FrozenModel, Json, ReplicaCount
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import Mode
from paceline.wire.array import Array
from paceline.wire.cursor import Cursor
from paceline.wire.message import Generation, Message
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.model import ShardFile, Stored, TableSpec


class Position(FrozenModel):
    """Where a run stands after an `Apply`. With the tables, it is all that a checkpoint holds."""

    step: NonNegativeInt = 0
    cursor: Cursor | None = None
    epoch: int = 0
    batches: int = 0
    tokens: int = 0
    skipped_records: int = 0
    data_report: Json = Field(default_factory=dict)
    seconds: float = 0.0
    loss: float | None = None
    lines: tuple[Json, ...] = ()
    """The metrics of the last step, or in `geo` mode of the last round's steps."""
    ahead: tuple[int, ...] = ()
    """In `async` mode, the batches beyond the cursor that are in the weights."""
    open: tuple[Json, ...] = ()
    """In `async` mode, the figures of the batches that have been applied since the last whole step."""

    loss_scale: float | None = None
    """Under float16, what the next step's losses are multiplied by, once a step has been made."""
    steady_steps: NonNegativeInt = 0
    """Since the loss scale last changed."""

    audited: NonNegativeInt = 0
    """How many batches have been computed again."""
    verified: dict[str, int] = Field(default_factory=dict)
    """By trainer, the step up to which its work is taken to be right."""
    exchanges: NonNegativeInt = 0
    """What a script's workers have committed, of which a step has several. No checkpoint holds it."""

    def verified_step_of(self, trainer: str) -> int:
        """A script's workers are all audited at once, under the name ""."""
        return self.verified.get(trainer, self.verified.get("", self.step))

    @property
    def commits(self) -> int:
        """A rank that is one behind, and holds the result of the next, can catch up by itself."""
        return self.exchanges or self.step

    @property
    def version(self) -> str:
        """Unlike the step, it tells apart two histories that a rollback has parted."""
        return digest(self.step, self.batches, self.seconds)

    @property
    def progress(self) -> tuple[int, int]:
        """It rises with each `Apply`, in every mode."""
        return self.step, self.batches


class ShardSlot(FrozenModel):
    """A shard's place in a job."""

    run: str = ""
    """A digest of all that decides the run's result."""
    bus: str = ""
    """The identity of Redis's state when the shard was loaded."""
    loaded_in: int = 0
    """The generation. Only shards that were loaded together belong together."""
    index: NonNegativeInt = 0
    count: ReplicaCount = 1

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index >= self.count:
            raise ValueError(f"there is no shard {self.index} of {self.count}")
        return self


class Endpoint(FrozenModel):
    member: str
    address: str
    token: str
    """Random, and known only through Redis. A direct connection proves it together with the secret."""


class Order(Message):
    generation: Generation


class Fence(Order):
    """From now on, refuse older generations and report to this coordinator. The answer is `ShardState`."""

    coordinator: str


class Load(Order):
    """Become a shard, with a checkpoint's values or with zeros. The answer is `ShardState` or `Damaged`."""

    seat: ShardSlot = Field(default_factory=ShardSlot)
    tensors: tuple[TensorSpec, ...]
    tables: tuple[TableSpec, ...] = ()
    optimizer: str
    mode: Mode = "sync"
    position: Position = Field(default_factory=Position)
    stored: Stored | None = None
    averages: bool = False
    """Whether to keep a moving average of the weights."""
    awaits_fill: bool = False
    """A new copy of a shard starts from zeros, and keeps what it is sent until `Fill` comes."""
    tracks_changes: bool = False
    """Whether a delta may be asked for that counts from this position."""


class Fill(Order):
    """Load a checkpoint, and repeat what has come since. The answer is `Filled`."""

    position: Position
    stored: Stored


class AskFolded(Order):
    """Asks for a `Folded` that may have been lost."""


class Apply(Order):
    """Step the optimizer with the folded gradient. Nothing else changes a shard. The answer is `Applied`."""

    position: Position
    clip_scale: float = 1.0
    lr_factor: float = 1.0
    average_share: float = 0.0
    skip: bool = False
    """Under float16 the gradient has overflowed. Only the buffers and the position change."""
    staged: tuple[Generation, int] | None = None
    """In `async` mode, the generation and the index of the push to apply."""
    oldest: int = 0
    """In `async` mode, pushes from weights with fewer batches than this will never be applied."""


class Save(Order):
    """Write this step's state into a folder. The answers are `Snapped`, and later `Saved`."""

    step: int
    folder: str
    frozen_folder: str | None = None
    """Where the frozen parameters go, unless an earlier checkpoint has written them."""
    since: str | None = None
    """For a delta, a position's version: write only the weights, and the rows that have changed since."""


class Dismiss(Order):
    """A shard that is leaving holds nothing that the job still needs."""


class Report(Message):
    shard: str
    generation: Generation


class ShardState(Report):
    endpoint: Endpoint
    seat: ShardSlot | None
    position: Position
    last_apply: Apply | None
    pushed_in: int = 0
    applied_from: int = 0
    """The generations of the last push that it took, and of the pushes that its last `Apply` applied."""
    has_gradient: bool = False


class Damaged(ShardState):
    """The checkpoint failed its check, and the shard is left empty."""

    cause: str


class Folded(Report):
    """The shard has every batch of a step."""

    step: int
    """The first step that it is for."""
    squares: Array
    """The mean gradient's sum of squares in each of the shard's blocks and partitions, in float64."""

    @model_validator(mode="after")
    def _check_squares(self) -> Self:
        if (self.squares.dtype, len(self.squares.shape)) != ("float64", 1):
            raise ValueError("squares is a flat array of float64")
        return self


class Filled(Report):
    step: int
    """That of the checkpoint."""
    problem: str | None = None


class Applied(Report):
    step: int
    batches: int = 0


class Broken(Report):
    """An `Apply` failed halfway, as when a table is full. The shard is left empty, and the job must end."""

    error: Failed


class Snapped(Report):
    """The state to be saved is copied, so the next step may be applied."""

    step: int
    since: str | None = None


class Saved(Report):
    step: int
    file: ShardFile | None
    frozen_file: ShardFile | None = None
    since: str | None = None
    problem: str | None = None
