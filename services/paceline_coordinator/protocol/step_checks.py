"""The checks between a step's last batch and its `Apply`: audits, and batches that are not finite. No I/O.

A batch that is not finite fails the job, or is skipped, only once an audit has shown that it is the batch's
own fault. A round of audits begins when the last one has ended.
"""

import math
from typing import NamedTuple

from paceline.base.errors import BadBatch, JobError
from paceline.base.values import Json
from paceline.bus.membership import Membership
from paceline.collective.audit import Audit, SpikeDetector, Vote, choose_batches, skip_advice
from paceline.wire.messages.data import BatchRef
from paceline.wire.messages.shards import Position
from paceline.wire.messages.training import Done, Figures, JobPlan, Task
from paceline_coordinator.protocol.batch_dealer import DealerProtocol

NOT_FINITE = "Lower optimizer.lr, set optimizer.clip_norm, or check the data."
_PATIENCE_SECONDS = 5.0
"""How long an audit waits for trainers that are still busy with a batch that another has finished."""


class ComputedBatch(NamedTuple):
    task: Task
    ref: BatchRef
    trainer: str
    figures: Figures


class NotFinite(BadBatch):
    pass


class StepChecks:
    def __init__(self, plan: JobPlan, dealer: DealerProtocol) -> None:
        self._plan, self._train, self._dealer = plan, plan.train, dealer
        self._losses, self._norms = SpikeDetector(), SpikeDetector()
        self._audit: Audit | None = None
        self._asked: dict[str, Task] = {}
        self._serial = 0

    @property
    def has_begun(self) -> bool:
        return self._audit is not None

    def begin(
        self,
        position: Position,
        batches: dict[int, ComputedBatch],
        norm: float | None,
        now: float,
        *,
        is_last: bool,
    ) -> None:
        """`batches` are by number. `norm` is None if it is unknown, or has overflowed in float16."""
        self._position, self._batches, self._norm, self._began = position, batches, norm, now
        losses = {
            number: each.figures.values["loss"] for number, each in batches.items() if each.figures.weight
        }
        self._bad = {
            number: f"the loss is {loss}" for number, loss in losses.items() if not math.isfinite(loss)
        }
        chosen = set(batches if norm is not None and not math.isfinite(norm) else ())
        if self._train.is_audited:
            authors = {number: each.trainer for number, each in batches.items()}
            is_new = self._train.shards_the_model and not position.verified.keys() >= {*authors.values()}
            chosen.update(choose_batches(authors, self._train.audit, at_least_one=is_last or is_new))
            chosen.update([number for number, loss in losses.items() if self._losses.is_spike(loss)])
            chosen.update(batches if norm and self._norms.is_spike(norm) else ())
        firsts = {
            each: Vote(batches[each].trainer, batches[each].figures.fingerprint) for each in sorted(chosen)
        }
        self._audit = Audit(firsts, position.verified if is_last else ())

    def on_message(self, task: Task, done: Done) -> None:
        if self._audit and self._asked.get(done.trainer) is task:
            del self._asked[done.trainer]
            (figures,) = done.figures
            self._audit.votes[task.number].append(Vote(done.trainer, figures.fingerprint))
            if not figures.is_gradient_finite and self._norm is not None:
                self._bad.setdefault(task.number, "the gradient is not finite")

    def advance(self, membership: Membership, now: float) -> Json | None:
        """Once the step has passed, what its position gains. It raises what it has found."""
        assert self._audit
        working = list(self._plan.ranks) or membership.working("trainer")
        self._asked = {trainer: task for trainer, task in self._asked.items() if trainer in working}
        if self._audit.votes:
            idle = [each for each in working if not self._dealer.is_busy(each)]
            if (
                self._asked
                or not idle
                or (idle != working and (self._plan.ranks or now - self._began < _PATIENCE_SECONDS))
            ):
                return None
            for trainer, request in self._audit.next_round(idle).items():
                self._ask(trainer, *request)
            if self._asked:
                return None
        self._raise_if_not_finite()
        audit, self._audit, step = self._audit, None, self._position.step
        verified = {each.trainer: step for each in self._batches.values()} | self._position.verified
        verified |= dict.fromkeys(audit.trainers, step + 1)
        known = {beat.member for beat in membership.known()} if self._train.is_audited else set()
        return {
            "audited": self._position.audited + len(audit.votes),
            "verified": {each: verified[each] for each in verified if each in known},
        }

    def _ask(self, trainer: str, number: int, with_known_batch: bool) -> None:
        batch, self._serial = self._batches[number], self._serial + 1
        self._asked[trainer] = Task(
            kind="audit",
            step=batch.task.step,
            index=self._serial,
            number=number,
            batches=(batch.ref,),
            loss_scale=batch.task.loss_scale,
            trainer=trainer,
            with_known_batch=with_known_batch,
        )
        self._dealer.add(self._asked[trainer])

    def _raise_if_not_finite(self) -> None:
        step = self._position.step + 1
        for number, what in sorted(self._bad.items()):
            place = f"batch {number - self._position.batches} of step {step}"
            raise NotFinite(
                f"{what} in {place}. {NOT_FINITE} {skip_advice([number], step, self._train.skip_batches)}",
                number,
            )
        if self._norm is not None and not math.isfinite(self._norm):
            raise JobError(f"the gradient is not finite in step {step}. {NOT_FINITE}")
