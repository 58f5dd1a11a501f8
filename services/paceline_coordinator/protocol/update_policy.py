"""How batches become updates of the weights, which is where the modes differ. No I/O."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from paceline.base.errors import BadBatch, JobError
from paceline.base.values import Json
from paceline.bus.membership import Membership
from paceline.collective.audit import skip_advice
from paceline.config.train import TrainConfig
from paceline.data.feed.batch_info import BatchInfo
from paceline.model.metrics import combine
from paceline.wire.messages.shards import Apply, Folded, Position
from paceline.wire.messages.training import Done, Figures, JobPlan, Task
from paceline_coordinator.protocol.batch_dealer import DealerProtocol
from paceline_coordinator.protocol.step_checks import NOT_FINITE


class Update(NamedTuple):
    apply: Apply
    spent: BatchInfo | None
    """Once it is applied, this batch and all before it are in the weights."""


class UpdatePolicy(ABC):
    def __init__(
        self, plan: JobPlan, dealer: DealerProtocol, position: Position, now: float, *, pauses: bool
    ) -> None:
        """`pauses` says whether there is anything to do when a validation is due."""
        self._pauses = pauses
        self._plan, self._train, self._dealer = plan, plan.train, dealer
        self._position, self._clock = position, now
        """Where the last update leads."""
        self._offered: deque[BatchInfo] = deque()
        self._is_used_up = False
        self._data_figures: Json = {}

    @staticmethod
    def was_cut_short(position: Position, train: TrainConfig) -> bool:
        """Whether that step had fewer batches because the data ended, and a longer run makes it again."""
        return False

    @property
    @abstractmethod
    def wants_batch(self) -> bool:
        """Data beyond the last step is not wanted, so that a bad record there fails nothing."""

    @property
    @abstractmethod
    def is_computing(self) -> bool:
        """Whether any batch is dealt and not yet in an update."""

    @property
    def is_starved(self) -> bool:
        """Whether an idle trainer could work if there were data."""
        return self.wants_batch and not self.is_computing

    @property
    def has_batch(self) -> bool:
        return bool(self._offered) or self.is_computing

    @property
    def is_over(self) -> bool:
        return self._is_long_enough or (self._is_used_up and not self.has_batch)

    @property
    def _is_long_enough(self) -> bool:
        at, train = self._position, self._train
        return at.step >= (train.steps or math.inf) or at.tokens >= (train.tokens or math.inf)

    @property
    def is_next_step_short(self) -> bool:
        """Whether the end of the data leaves it fewer batches than a longer run would give it."""
        return False

    def offer(self, batch: BatchInfo | None) -> None:
        """None says that the data is used up."""
        if batch:
            self._offered.append(batch)
        self._is_used_up = batch is None

    @abstractmethod
    def deal(self) -> None:
        """Give the dealer what may be computed on the weights that the last update leads to."""

    @abstractmethod
    def on_message(self, task: Task, done: Done) -> None: ...

    def check_losses(self, task: Task, done: Done) -> None:
        for number, batch in zip(task.numbers, done.figures, strict=False):
            if not math.isfinite(loss := batch.values["loss"]):
                way = skip_advice([number], task.step + 1, self._train.skip_batches)
                raise BadBatch(f"the loss is {loss} in {task}. {NOT_FINITE} {way}", number)

    def check(self, membership: Membership, now: float) -> None:  # noqa: B027
        """Go on with whatever must pass before the next update."""

    def on_folded(self, report: Folded) -> None:  # noqa: B027
        pass

    def lacks_fold_of(self, holder: str) -> bool:
        return False

    @abstractmethod
    def next_update(self, now: float) -> Update | None: ...

    def _moved(self, spent: BatchInfo | None, batches: Sequence[Figures], now: float) -> Position:
        """The position with these batches in the weights. Its step and its lines are yet to be set."""
        before, elapsed, self._clock = self._position, now - self._clock, now
        update: Json = {
            "batches": before.batches + len(batches),
            "tokens": before.tokens + sum(batch.tokens for batch in batches),
            "seconds": before.seconds + elapsed,
        }
        if spent:
            self._data_figures = spent.figures
            update |= {"cursor": spent.cursor, "epoch": spent.epoch}
            update |= {"skipped_records": spent.skipped, "data_report": spent.report}
        return before.model_copy(update=update)

    def _line(self, position: Position, batches: Sequence[Figures], norm: float | None) -> Json:
        """For the step that leads to `position`."""
        optimizer = self._plan.optimizer
        factor, lr = (
            optimizer.lr_factor(position.step, self._position.tokens),
            (optimizer.model_extra or {}).get("lr"),
        )
        return {
            "step": position.step,
            "loss": None,
            **combine(batches),
            "gradient_norm": norm,
            "lr_factor": factor,
            **({"lr": lr * factor} if lr is not None else {}),
            **position.model_dump(include={"epoch", "batches", "tokens"}),
            "seconds": round(position.seconds, 4),
            **self._data_figures,
        }

    def _check_norm(self, norm: float) -> None:
        if not math.isfinite(norm):
            raise JobError(f"the gradient is not finite in step {self._position.step + 1}. {NOT_FINITE}")
