"""A job with the files, the model and the defaults that its run has pinned."""

from dataclasses import dataclass, field
from functools import cached_property

from paceline.base.digest import digest
from paceline.checkpoint.checks_record import Checks
from paceline.checkpoint.run_folder import Pins
from paceline.config.job import AnyJob, Job
from paceline.config.optimizer import OptimizerConfig
from paceline.config.resolve import result_settings
from paceline.config.table import LIMITS
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig
from paceline.wire.messages.model import TableSpec
from paceline.wire.messages.shards import Endpoint
from paceline.wire.messages.training import JobPlan


@dataclass(frozen=True)
class PinnedRun:
    job: AnyJob
    optimizer: OptimizerConfig
    pins: Pins
    tensors: tuple[TensorSpec, ...]
    """The model's, with all of `stepper`'s arguments."""
    stepper: str
    """The optimizer whose state the checkpoints hold."""
    checks: Checks = field(default_factory=Checks)

    @property
    def train(self) -> TrainConfig:
        """A run ends when its learning rate has decayed to 0, even if it has data left."""
        train, last = self.job.train, self.optimizer.last_useful_step
        if skipped := self.checks.skipped_batches:
            train = train.model_copy(update={"skip_batches": sorted({*train.skip_batches, *skipped})})
        if last is None or (train.steps and train.steps <= last):
            return train
        return train.model_copy(update={"steps": last, "validate_every": train.validation_interval})

    @property
    def tables(self) -> tuple[TableSpec, ...]:
        """As they were pinned, with this launch's limits and files."""

        settings = self.job.tables if isinstance(self.job, Job) else {}

        def limited(table: TableSpec) -> TableSpec:
            own = {
                key: each
                for key, each in settings.get(table.name, {}).items()
                if key in (*LIMITS, "init_from")
            }
            return table.model_copy(update={"config": table.config.model_copy(update=own)})

        return tuple(map(limited, self.pins.model.tables))

    @property
    def delta_seconds(self) -> float | None:
        return self.job.delta_seconds if isinstance(self.job, Job) else None

    @cached_property
    def digest(self) -> str:
        """A failed audit changes it, so that no holder's state from before counts as this run's."""
        pins = self.pins.model_dump(mode="json", exclude={"job"})
        return digest(self.job.out, result_settings(self.job), pins, len(self.checks.disagreements))

    def plan(self, generation: int, shards: list[Endpoint]) -> JobPlan:
        return JobPlan(
            generation=generation,
            model=self.pins.model.identity,
            train=self.train,
            optimizer=self.optimizer,
            transport=self.job.transport,
            shards=tuple(shards),
            frozen="" if self.job.train.init_from else self.pins.model.frozen,
        )
