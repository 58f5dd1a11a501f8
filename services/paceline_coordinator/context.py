"""What the coordinator's parts share."""

import asyncio
import time
from collections.abc import Callable, Container, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from paceline.base.digest import digest
from paceline.base.errors import JobError
from paceline.base.tasks import cancel
from paceline.bus.membership import MemberGone, Membership
from paceline.checkpoint.run_folder import Pins, RunFolder
from paceline.checkpoint.store import CheckpointId
from paceline.config.data import Split
from paceline.config.job import Job
from paceline.config.optimizer import OptimizerConfig
from paceline.config.resolve import result_settings
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig
from paceline.data.feed.feed import Feed
from paceline.service.service import Service
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.model import TableSpec
from paceline.wire.messages.shards import Dismiss, Endpoint, Position
from paceline.wire.messages.training import JobPlan

T = TypeVar("T")
M = TypeVar("M", bound=Message)

HELD_OUT: tuple[Split, ...] = ("validation", "test")

_PATIENCE_SECONDS = 3.0
_MOST_BREAKS = 10


@dataclass
class Context:
    service: Service
    folder: RunFolder
    shards_wanted: int
    membership: Membership = field(default_factory=Membership)
    halting: asyncio.Event = field(default_factory=asyncio.Event)
    """The job is to stop, or this coordinator to leave."""
    damaged: set[CheckpointId] = field(default_factory=set)
    listener: Callable[[Message], None] | None = None
    """Where the answers of trainers and shards go."""
    run: "PinnedRun | None" = None
    shards: list[str] = field(default_factory=list)
    """Those of the generation in hand, in order, once they are chosen."""
    position: Position | None = None
    feed: Feed | None = None
    """That of the training data, while there is training."""
    wants_checkpoint: bool = False
    ranks_expected: int = 0
    was_running: bool = False
    """Whether the job had been led by another when this coordinator took over."""
    _breaks: tuple[int, int] = (0, 0)
    _disk: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "run-folder"))

    async def on_disk(self, function: Callable[..., T], *arguments: Any) -> T:
        """Work on the run folder. It is done in order, so an abandoned write cannot overtake a later read."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._disk, function, *arguments)
        except OSError as error:
            raise JobError(f"cannot use the run folder {self.folder.location}: {error}") from None

    async def ask(self, member: str, message: Message, expect: type[M]) -> M:
        """Raises MemberGone if the member leaves or falls silent first."""
        return await self.membership.while_live(
            member, self.service.bus.request(member, message, expect, resend=1), 3
        )

    async def ask_a_trainer(self, message: Message, expect: type[M]) -> M:
        return await self.with_a_trainer(lambda trainer: self.ask(trainer, message, expect))

    async def with_a_trainer(self, work: Callable[[str], Coroutine[Any, Any, T]]) -> T:
        """Work that any trainer can do. One may be stuck in an old batch, so others join in after a while."""
        begun: dict[asyncio.Task[T], str] = {}
        try:
            while True:
                trainers = (
                    self.membership.working("trainer") if begun else await self.membership.wait_for("trainer")
                )
                if idle := [trainer for trainer in trainers if trainer not in begun.values()]:
                    begun[asyncio.create_task(work(idle[0]))] = idle[0]
                patience = _PATIENCE_SECONDS * len(begun) ** 2
                done, _ = await asyncio.wait(begun, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    del begun[task]
                    with suppress(MemberGone):
                        return task.result()
        finally:
            await cancel(*begun)

    async def dismiss_leaving(self, generation: int, holders: Container[str] = ()) -> list[str]:
        """Shards and ranks wait for this before they go. `holders` must first write a checkpoint."""
        leaving = [
            each for each in (*self._leaving("params"), *self._leaving("trainer")) if each not in holders
        ]
        await self.service.bus.send_all(
            Outgoing(member, Dismiss(generation=generation)) for member in leaving
        )
        return leaving

    def must_reseat(self, shards: list[str]) -> bool:
        """Whether these shards should hand over through a checkpoint."""
        if any(shard in shards for shard in self._leaving("params")):
            return True
        return 0 < len(shards) != self.shards_wanted <= len(self.membership.working("params"))

    def must_regroup(self, plan: JobPlan) -> bool:
        """Whether the plan's ranks should, as one is leaving or there is room for a newcomer."""
        if not plan.ranks:
            return False
        trainers = self.membership.working("trainer")
        if any(rank in plan.ranks for rank in self._leaving("trainer")):
            self.ranks_expected = len(trainers)
            return True
        return len(plan.ranks) < min(len(trainers), plan.train.batches_per_step)

    @staticmethod
    def check_patience(since: float, awaited: str, job: Job) -> None:
        if time.monotonic() - since > job.launch.patience_seconds:
            raise JobError(
                f"the job has waited {job.launch.patience_seconds} s (launch.patience_seconds) for "
                f"{awaited}. Start all services again, and it resumes from its last checkpoint."
            )

    def count_break(self, step: int, reason: str) -> None:
        """Steps that are repeated after a rollback are no progress."""
        furthest, count = self._breaks
        self._breaks = (step, 1) if step > furthest else (furthest, count + 1)
        if self._breaks[1] >= _MOST_BREAKS:
            raise JobError(
                f"the group has broken {_MOST_BREAKS} times while training stood still; the last time, "
                f"{reason}\nTrainers must reach each other at the addresses of their --listen."
            )

    def _leaving(self, service: str) -> list[str]:
        return [beat.member for beat in self.membership.live(service) if beat.leaving]


@dataclass(frozen=True)
class PinnedRun:
    """A job with all that it has pinned."""

    job: Job
    optimizer: OptimizerConfig
    pins: Pins
    tensors: tuple[TensorSpec, ...]
    """The model's, with all of `stepper`'s arguments."""

    @property
    def stepper(self) -> str:
        """The optimizer whose state the checkpoints hold."""
        return "sgd" if self.job.train.mode == "geo" else self.optimizer.name

    @property
    def train(self) -> TrainConfig:
        """A run ends when its learning rate has decayed to 0, even if it has data left."""
        train, last = self.job.train, self.optimizer.last_useful_step
        if last is None or (train.steps and train.steps <= last):
            return train
        return train.model_copy(update={"steps": last, "validate_every": train.validation_interval})

    @property
    def tables(self) -> tuple[TableSpec, ...]:
        """As they were pinned, with this launch's `max_bytes`."""

        def limited(table: TableSpec) -> TableSpec:
            limit = self.job.tables.get(table.name, {}).get("max_bytes", table.config.max_bytes)
            return table.model_copy(update={"config": table.config.model_copy(update={"max_bytes": limit})})

        return tuple(map(limited, self.pins.model.tables))

    @cached_property
    def digest(self) -> str:
        return digest(
            self.job.out, result_settings(self.job), self.pins.model_dump(mode="json", exclude={"job"})
        )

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
