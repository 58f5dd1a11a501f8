"""Training within one generation. No I/O: events go in, and `advance` says what to do.

Each update of the weights passes through these phases:

    CLOSING     the last update is in the weights; validate them if it is due, and record its steps' lines
    COMPUTING   the mode's `UpdatePolicy` deals batches, until it has the next update
    APPLYING    holders step their optimizers

A holder is a shard or, in `allreduce` mode, a rank.

Its rules:
- There is one `Apply` at a time, and only if the step has passed its `StepChecks`. No new batch is offered
  to the dealer until every holder has applied it, unless ranks are the only holders: each waits for itself.
- A step's line is recorded before the next `Apply`. So a successor lacks at most the lines that the shards'
  position carries.
- A failure halts the steps, so that they get a checkpoint, unless it is a holder's own.
- A step that the end of the data cuts short has a checkpoint before it, from which a longer run goes on.
- A step that validates best has its checkpoint before it has its line, and so before it counts as the best.
- Every order is repeated until its effect is seen, and every answer may come late, twice or never.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from paceline.base.errors import BadBatch, JobError, PacelineError, error_for
from paceline.base.values import Json
from paceline.bus.membership import Membership
from paceline.checkpoint.best_step import BestStep
from paceline.collective.audit import skip_advice
from paceline.config.data import Split
from paceline.data.splits.held_out_parts import HeldOutPart
from paceline.model.metrics import Combined
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.shards import (
    Applied,
    AskFolded,
    Broken,
    Filled,
    Folded,
    Order,
    Position,
    Report,
    Saved,
    Snapped,
)
from paceline.wire.messages.training import Answer, Done, Dropped, JobPlan, Raised, Task
from paceline_coordinator.protocol.actions import Action, RecordMetrics, Regroup, Release, SkipBatch
from paceline_coordinator.protocol.batch_dealer import RESEND_SECONDS, DealerProtocol
from paceline_coordinator.protocol.checkpoint_schedule import CheckpointSchedule
from paceline_coordinator.protocol.shard_copies import CopyFilling
from paceline_coordinator.protocol.step_checks import NOT_FINITE, NotFinite
from paceline_coordinator.protocol.update_policy import Update, UpdatePolicy
from paceline_coordinator.protocol.validation_pass import Validation

_STUCK_SECONDS = 10.0


class Phase(enum.Enum):
    CLOSING = enum.auto()
    COMPUTING = enum.auto()
    APPLYING = enum.auto()
    FINISHED = enum.auto()


class Steps:
    def __init__(
        self,
        plan: JobPlan,
        policy: type[UpdatePolicy],
        dealer: DealerProtocol,
        checkpoints: CheckpointSchedule,
        *,
        position: Position,
        recorded: int,
        held_out: Sequence[HeldOutPart],
        previews: bool,
        now: float,
        may_skip: bool = False,
        best: BestStep | None = None,
        filling: CopyFilling | None = None,
    ) -> None:
        """`recorded` is the last step that has its line."""
        self.position, self.best = position, best or BestStep(plan.train)
        pauses = previews or any(part.split == "validation" for part in held_out)
        self.updates = policy(plan, dealer, position, now, pauses=pauses)
        self._filling = filling or CopyFilling(plan, position, 0)
        self.validation: Validation | None = None
        self.results: dict[Split, Combined] = {}
        self.halting = False
        """Set it to stop at the next checkpoint, which is then taken at once."""
        self.pausing = False
        """Set it to stop between two steps, with no checkpoint."""
        self.failure: PacelineError | None = None
        """What the job is to end with, once it has halted."""
        self._generation, self._train, self._holders = plan.generation, plan.train, plan.holders
        self._has_shards, self._has_ranks, self._failed_at = bool(plan.shards), bool(plan.ranks), math.inf
        self._dealer, self._checkpoints, self._may_skip = dealer, checkpoints, may_skip
        self._recorded, self._held_out, self._previews = recorded, held_out, previews
        self._phase = Phase.CLOSING
        self._update: Update | None = None
        self._applied: set[str] = set()
        self._sent: dict[tuple[str, type], tuple[Order, float]] = {}
        self._actions: list[Action] = []

    @property
    def is_finished(self) -> bool:
        return self._phase is Phase.FINISHED and self._is_saved

    @property
    def is_halted(self) -> bool:
        is_between_steps = self._phase not in (Phase.APPLYING, Phase.FINISHED)
        return self.halting and is_between_steps and (self._is_saved or self._has_failed_at_once)

    @property
    def is_paused(self) -> bool:
        has_open_step = self.updates.is_computing and not self._train.applies_each_batch
        is_between_steps = self._phase is Phase.COMPUTING and not has_open_step
        return self.pausing and is_between_steps and not (self.halting or self._checkpoints.is_busy)

    @property
    def _has_failed_at_once(self) -> bool:
        return self.failure is not None and not self.position.step

    @property
    def is_waiting_for_data(self) -> bool:
        return self._phase is not Phase.APPLYING and not self.validation and self.updates.is_starved

    def on_message(self, message: Message, now: float) -> None:
        if isinstance(message, Answer):
            with self._failing():
                if not self.failure and (task := self._dealer.on_message(message, now)):
                    self._on_answer(message, task)
        elif isinstance(message, Report) and message.generation == self._generation:
            self._on_report(message)

    def advance(self, membership: Membership, now: float) -> list[Action]:
        deals = []
        with self._failing():
            if self._phase is Phase.COMPUTING and not self.halting:
                self.updates.check(membership, now)
            while self._move(now):
                pass
            deals = [] if self.halting else self._dealer.deal(membership, now)
        self._check_stuck(now)
        actions, self._actions = self._actions, []
        actions += filter(None, [self._checkpoints.commit()])
        return [*self._order_holders(now), *deals, *actions]

    def fail(self, error: PacelineError) -> None:
        """The first cause stands."""
        self.failure, self.halting = self.failure or error, True

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except PacelineError as error:
            if isinstance(error, NotFinite) and self._may_skip:
                raise SkipBatch(error.number) from None
            self.fail(error)

    @property
    def _is_over(self) -> bool:
        return self.updates.is_over or self.best.is_out_of_patience

    @property
    def _is_saved(self) -> bool:
        return self._checkpoints.committed >= self.position.step and not self._checkpoints.is_busy

    def _check_stuck(self, now: float) -> None:
        """A rank whose peer has failed may be stuck in a collective, and would never write its part."""
        if self.failure and self._has_ranks and not self._checkpoints.has_snapshots:
            self._failed_at = min(self._failed_at, now)
            if now - self._failed_at > _STUCK_SECONDS:
                raise JobError("a rank does not answer")

    def _may_deal_ahead(self, now: float) -> bool:
        """It spares the ranks a round trip, where they have nothing else to do between two steps."""
        assert self._update
        after = self._update.apply.position
        is_save_due = self._checkpoints.is_any_due(after.step, now) or self.updates.is_next_step_short
        return not (self._has_shards or self.pausing or self._is_validation_due(after.lines) or is_save_due)

    def _is_validation_due(self, lines: Sequence[Json]) -> bool:
        return any(line["step"] % self._train.validation_interval == 0 for line in lines)

    def _on_answer(self, answer: Answer, task: Task) -> None:
        match answer:
            case Raised(error=error) if task.kind == "train" and error.exit_status == JobError.exit_status:
                way = skip_advice(list(task.numbers), task.step + 1, self._train.skip_batches)
                raise BadBatch(f"in {task}, {error.cause}\n{way}", task.number)
            case Raised(error=error):
                raise error_for(error.exit_status, f"in {task}, {error.cause}")
            case Dropped(batch_gone=True):
                raise Regroup(f"the data of {task} is no longer in Redis")
            case Done() if self.validation:
                for loss in (batch.values["loss"] for batch in answer.figures):
                    if not math.isfinite(loss):
                        raise JobError(f"the loss is {loss} in {task}. {NOT_FINITE}")
                self.validation.on_message(answer)
            case Done():
                self.updates.check_losses(task, answer)
                self.updates.on_message(task, answer)

    def _on_report(self, report: Report) -> None:
        match report if report.shard in self._holders else None:
            case Broken(error=error):
                raise error_for(error.exit_status, f"in step {self.position.step + 1}, {error.cause}")
            case Snapped() | Saved() as news:
                self._checkpoints.on_message(news)
            case Filled() as filled:
                self._actions += filter(None, [self._filling.on_message(filled)])
            case Folded() as folded:
                self.updates.on_folded(folded)
            case Applied(step=step, batches=batches):
                if self._update and (step, batches) == self._update.apply.position.progress:
                    self._applied.add(report.shard)

    def _move(self, now: float) -> bool:
        """Go on to the next phase if its time has come."""
        if self._phase is Phase.APPLYING:
            if self._may_deal_ahead(now):
                self.updates.deal()
            return len(self._applied) == len(self._holders) and self._end_update()
        if self._has_failed_at_once:
            return False
        must_save = self.halting or self._is_over or self.updates.is_next_step_short
        self._checkpoints.is_asked_for |= self._filling.wants_checkpoint and not self._checkpoints.is_busy
        may_apply = self._checkpoints.consider(self.position, must_save, now)
        may_apply &= not self._filling.holds_up(self.position, is_saving=self._checkpoints.is_busy)
        if self._phase is Phase.CLOSING and not self.failure:
            return self._close(now)
        if self.halting or self.is_paused or self._phase is Phase.FINISHED:
            return False
        self.updates.deal()
        if may_apply and (update := self.updates.next_update(now)):
            self._update, self._phase = update, Phase.APPLYING
        return self._phase is Phase.APPLYING

    def _close(self, now: float) -> bool:
        is_last = self._is_over
        if self._train.epochs and not (is_last or self.updates.has_batch):
            return False  # Whether this was the last step is not known yet.
        lines = [line for line in self.position.lines if line["step"] > self._recorded]
        if is_last or (self._is_validation_due(lines) and not self.position.open):
            if (results := self._validate(is_last, now)) is None:
                return False
            named = {f"{split}_{name}": value for split in results for name, value in results[split].items()}
            lines[-1:] = [line | named for line in lines[-1:]]
        self._recorded = max(self._recorded, self.position.step)
        self._actions += map(RecordMetrics, lines)
        for line in lines:
            self.best.add(line)
        self._phase = Phase.FINISHED if self._is_over else Phase.COMPUTING
        return True

    def _validate(self, is_last: bool, now: float) -> dict[Split, Combined] | None:
        """Its results, once it is complete. The test split is only for weights that may be exported."""
        if self.validation is None:
            self.validation = Validation(
                self._dealer,
                self.position.step,
                self._held_out,
                previews=self._previews,
                is_last=is_last,
                wants_test=lambda figures: (
                    self.best.is_beaten_by(figures) or (is_last and not self.best.line)
                ),
            )
        self._actions += self.validation.advance()
        if not self.validation.is_complete:
            return None
        if self.best.is_beaten_by(self.validation.results.get("validation", {})) and not self._is_saved:
            self._checkpoints.consider(self.position, True, now)
            return None
        self.results, self.validation = self.validation.results, None
        return self.results

    def _end_update(self) -> bool:
        assert self._update
        self.position, self._phase = self._update.apply.position, Phase.CLOSING
        if self._update.spent:
            self._actions.append(Release(self._update.spent))
        self._update, self._applied = None, set()
        return True

    def _order_holders(self, now: float) -> list[Outgoing]:
        """Each order goes out when it is new, and again while it is unanswered."""
        due, sent = [], {}
        for holder in self._holders:
            orders = self._checkpoints.order(holder), self._filling.order(holder), self._step_order(holder)
            for order in filter(None, orders):
                # A holder reports its fold unasked, so the question is put only when that report is late.
                never = now if isinstance(order, AskFolded) else -math.inf
                last, at = self._sent.get((holder, type(order)), (order, never))
                if last != order or now - at >= RESEND_SECONDS:
                    due.append(Outgoing(holder, order))
                    at = now
                sent[holder, type(order)] = (order, at)
        self._sent = sent
        return due

    def _step_order(self, holder: str) -> Order | None:
        if self._update:
            return None if holder in self._applied else self._update.apply
        return AskFolded(generation=self._generation) if self.updates.lacks_fold_of(holder) else None
