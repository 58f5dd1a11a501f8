"""What a model is made of, and how its values are stored."""

from collections.abc import Callable

from pydantic import Field, NonNegativeInt

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import FrozenModel, Json
from paceline.config.table import TableConfig, TableName
from paceline.config.tensor_spec import Dtype, TensorSpec
from paceline.wire.message import Message
from paceline.wire.row_layout import Accessor

VALUE = "value"
"""The slot of a tensor's own values. The other slots are the optimizer's, under its names for them."""
AVERAGE = "moving_average"
"""Under `train.ema_decay`, the slot of a trained tensor's moving average."""


class TableSpec(FrozenModel):
    """A sparse table."""

    name: TableName
    config: TableConfig
    accessor: Accessor


class ModelIdentity(FrozenModel):
    """Trainers that agree in these compute the same gradients."""

    settings: str
    sources: dict[str, str]
    """The SHA-256 of a user's recipe and rules, and of the modules that the recipe imports from beside it."""
    tensors: str
    inputs: dict[str, str] = Field(default_factory=dict)
    """Digests of the other files that the model is built from, by what to call them."""

    def check_inputs(self, pinned: "ModelIdentity") -> None:
        if changed := [name for name, each in pinned.inputs.items() if self.inputs.get(name) != each]:
            raise InputError(f"{changed[0]} has changed since this run started. Restore it.")

    def fits(self, pinned: "ModelIdentity") -> bool:
        is_alike = (self.settings, self.tensors) == (pinned.settings, pinned.tensors)
        return is_alike and all(
            self.sources.get(name, "missing") == each for name, each in pinned.sources.items()
        )


def tensors_digest(tensors: tuple[TensorSpec, ...]) -> str:
    return digest([(tensor.name, tensor.dtype, tensor.shape, tensor.role) for tensor in tensors])


class Describe(Message):
    """Asks a trainer what its model is. The answer is `Described`."""


class Described(Message):
    identity: ModelIdentity
    tensors: tuple[TensorSpec, ...]
    tables: tuple[TableSpec, ...] = ()
    default_optimizer: Json
    """The recipe's own `[optimizer]` section."""
    frozen: str = ""
    """A digest of the frozen parameters' values."""
    previews: bool = False
    """Whether the recipe shows samples as it trains."""
    classes: tuple[str, ...] = ()
    """The names of the labels, if the recipe has asked for them."""


class AskSources(Message):
    """Asks a trainer for the files that its identity has digests of. The answer is `Sources`."""


class Sources(Message):
    files: dict[str, bytes]


class Extent(FrozenModel):
    """Elements `start` to `stop` of one slot of a flattened tensor, as raw bytes in a shard's file."""

    tensor: str
    slot: str
    dtype: Dtype
    start: NonNegativeInt
    stop: NonNegativeInt
    scalar: bool = False
    """The slot is one number for the whole tensor, such as Adam's step count."""
    offset: int
    sha256: str


class ShardFile(FrozenModel):
    name: str
    extents: tuple[Extent, ...]
    is_frozen: bool = False
    """It holds frozen parameters, lies in the run's `frozen/`, and serves all of its checkpoints."""


class Stored(FrozenModel):
    """The files of a checkpoint."""

    folder: str
    files: tuple[ShardFile, ...]
    accessors: dict[str, Accessor] = Field(default_factory=dict)
    """The layout in which each sparse table's rows were written."""
    frozen_folder: str = ""
    fresh: tuple[str, ...] = ()
    """In a warm start, the tensors that it lacks, which keep their first values."""
    table_files: dict[str, str] = Field(default_factory=dict)
    """In a warm start from a model's folder, where each table's keys and weights are."""

    def with_extents(self, change: Callable[[Extent], Extent | None]) -> "Stored":
        files = (
            file.model_copy(update={"extents": tuple(filter(None, map(change, file.extents)))})
            for file in self.files
        )
        return self.model_copy(update={"files": tuple(files)})

    def averaged(self) -> "Stored":
        """With the moving averages, if it has any, in place of the values."""
        names = {each.tensor for file in self.files for each in file.extents if each.slot == AVERAGE}

        def change(extent: Extent) -> Extent | None:
            if extent.slot == AVERAGE:
                return extent.model_copy(update={"slot": VALUE})
            return None if extent.tensor in names else extent

        return self.with_extents(change)
