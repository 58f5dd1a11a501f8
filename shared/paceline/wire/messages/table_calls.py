"""What a `ParamClient` asks of a shard. In a payload, keys are uint64 and all else is float32."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from paceline.base.values import FrozenModel
from paceline.config.lr_schedule import TableSchedule
from paceline.config.standalone import DenseConfig
from paceline.config.table import PARTITIONS, TableConfig, TableName
from paceline.wire.messages.calls import Call, Outcome, Seconds
from paceline.wire.messages.model import ShardFile
from paceline.wire.row_layout import Accessor

SaveMode = Literal["checkpoint", "base", "delta"]
BarrierKind = Literal["send", "receive", "leave"]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Factor = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
StepCount = Annotated[int, Field(ge=0, lt=2**62)]


class TableDefinition(FrozenModel):
    """What a table was created with."""

    name: TableName
    sparse: TableConfig | None = None
    dense: DenseConfig | None = None
    schedule: TableSchedule | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.sparse is None) == (self.dense is None):
            raise ValueError("a table is either sparse or dense")
        return self


class TableListing(FrozenModel):
    definition: TableDefinition
    accessor: Accessor | None = None
    used: bool = True
    """It has had a call since its creation, so it once was on every shard."""
    lost: str | None = None


class ListTables(Call):
    """The answer is `TablesListed`."""


class TablesListed(Outcome):
    tables: dict[str, TableListing]


class CreateTable(Call):
    definition: TableDefinition


class TableCall(Call):
    table: str


class PullSparse(TableCall):
    """The payload is the keys, and that of the outcome their rows."""

    count: NonNegativeInt
    training: bool = False


class PushSparseParam(TableCall):
    """The payload is the keys, and then their rows."""

    count: NonNegativeInt


class PushSparseGradient(TableCall):
    """The payload is the keys, their gradients and, where these say so, their shows and their clicks."""

    count: NonNegativeInt
    shows: bool = False
    clicks: bool = False
    lr_factor: Factor = 1.0


class PullGeo(TableCall):
    """The answer is `Counted`, with the keys that have changed for this caller, and then their rows."""

    afresh: bool = False
    """All keys count as changed."""


class ReadPartition(TableCall):
    """The answer is `Counted`, with the rows as a base stores them, by key."""

    partition: int = Field(ge=0, lt=PARTITIONS)


class ShrinkTable(TableCall):
    """The answer is `Counted`."""

    threshold: Finite | None = None


class Counted(Outcome):
    count: int


class PullDense(TableCall):
    """Elements count from the start of the whole table."""

    start: NonNegativeInt
    stop: NonNegativeInt


class PushDenseParam(TableCall):
    start: NonNegativeInt


class PushDenseGradient(TableCall):
    lr_factor: Factor = 1.0


class MeasureTable(TableCall):
    """The answer is `Measured`."""


class Measured(Outcome):
    rows: int
    memory: int
    candidates: int = 0
    evicted: int = 0
    folders: tuple[str, ...] = ()


class SaveCall(Call):
    save: Token
    folder: str
    mode: SaveMode
    tables: tuple[str, ...]


class WriteSave(SaveCall):
    """Write this shard's file. The answer is `SaveWritten`."""

    threshold: Finite = 0.0
    overwrite: bool = True
    """Whether it may replace a save that these tables have not grown from."""


class SaveWritten(Outcome):
    file: ShardFile
    follows: dict[str, str]
    """For a delta, the save that each sparse table's changes count from."""


class CommitSave(SaveCall):
    """To the first shard: write the manifest."""

    files: tuple[ShardFile, ...]
    follows: dict[str, str]


class EndSave(SaveCall):
    """The save was committed or, if not, its file is to be deleted."""

    committed: bool


class ReadSave(Call):
    """The answer is `SaveRead`."""

    folder: str


class SaveRead(Outcome):
    save: str
    definitions: tuple[TableDefinition, ...]
    global_step: int


class StageTables(Call):
    """Build tables beside those in use: from the folders, which must hold these saves, or else empty."""

    change: Token
    definitions: tuple[TableDefinition, ...]
    folders: tuple[str, ...] = ()
    saves: tuple[str, ...] = ()


class SwapTables(Call):
    """Put the staged tables in place or, without `commit`, drop them."""

    change: Token
    commit: bool
    global_step: StepCount | None = None


class AdvanceStep(Call):
    """Raise the global step to `at_least`, and then by `by`. The answer is `Counted`."""

    at_least: StepCount = 0
    by: StepCount = 0


class Arrive(TableCall):
    """To the first shard, which holds the barriers. The answer is `Released`."""

    client: str
    member: str
    kind: BarrierKind
    members: PositiveInt
    timeout: Seconds
    silence: Seconds


class Released(Outcome):
    problem: str | None = None


class StartProfiler(Call):
    pass


class StopProfiler(Call):
    """The answer is `Profiled`."""


class Timing(FrozenModel):
    """The time that shards spent on one operation on one table, with no time for waiting or transfer."""

    operation: str
    table: str
    calls: int
    seconds: float
    longest: float


class Profiled(Outcome):
    timings: tuple[Timing, ...]


class StopServer(Call):
    pass
