"""The two exchanges that give a script batches: a pass over a step's, and an evaluation."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch

from paceline.base.errors import InputError, PeerFault
from paceline.base.values import Json
from paceline.client.training.batches import Batches
from paceline.client.training.gradients import BatchGradient, Gradients
from paceline.client.training.peers import Peers, agree_on
from paceline.client.training.script_mistakes import LOOP_LEFT_EARLY
from paceline.client.training.script_state import ScriptState
from paceline.client.training.step import BatchLog, BatchLoop, LoggedBatch
from paceline.collective.audit import Audit, ComputedWrongly, SpikeDetector, Vote, choose_batches
from paceline.collective.group import Group
from paceline.config.job import ScriptJob
from paceline.model.determinism import batch_seed, seed_everything
from paceline.model.metrics import finite_or_none
from paceline.service.spans import span


class _Computed(NamedTuple):
    logged: LoggedBatch
    gradient: tuple[Any, ...]
    """The fields of a `BatchGradient`."""
    is_spike: bool
    is_new: bool
    """Whether its worker has yet to be audited."""


class StepRunner:
    def __init__(self, job: ScriptJob, state: ScriptState, peers: Peers) -> None:
        self._job, self._state, self._peers = job, state, peers
        self.is_open = False
        """It stays so if the script leaves an inner loop early."""
        self.made = 0
        """Passes over the current step."""
        self.audited = 0
        self.not_finite: list[int] = []
        """The batches that have made the last pass's gradient so."""
        self.replay: list[Json] = []
        """In a rerun, the batches of its last step."""
        self._is_new, self._losses = True, defaultdict[int, SpikeDetector](SpikeDetector)

    def begin_step(self) -> None:
        self._is_new, self.made, self.audited = self._is_new and not self.made, 0, 0
        self._gradients.clear()
        self._seed("step", self._state.position.step)

    def check_closed(self) -> None:
        if self.is_open:
            raise InputError(LOOP_LEFT_EARLY)

    def train(self, step: BatchLoop, size: int, *, is_last: bool) -> Iterator[Any]:
        """Over the `size` batches of the current step, in waves of one for each worker."""
        gradients, number = self._gradients, self._state.position.step + 1
        with self._opened(), gradients.in_pass():
            for group in self._peers.attempts():
                with suppress(PeerFault):
                    fold, batches = gradients.fold_for(group), list[_Computed]()
                    for index in range(group.rank, size + -size % group.size, group.size):
                        own = (yield from self._compute(step, index, group.size)) if index < size else None
                        if own and number == self._job.rerun_until:
                            self._note_for_replay(index, own)
                        with span("reduce", number):
                            wave = [
                                each and _Computed(*each)
                                for each in agree_on(group, "the batches of a step", own)
                            ]
                            fold.fold_wave([each.gradient[0] if each else fold.note(0, ()) for each in wave])
                        batches += filter(None, wave)
                    with span("reduce", number):
                        fold.finish()
                    audit = yield from self._audit(step, group, batches, is_last)
                    with span("reduce", number):
                        self._peers.hold_and_commit(group)
            gradients.end_pass(
                [BatchGradient(*each.gradient) for each in batches], [each.logged[0] for each in batches]
            )
        step._add_means([each.logged for each in batches])
        self.made, self.audited = self.made + 1, self.audited + len(audit.votes)
        self._seed(f"after pass {self.made}", number)

    def evaluate(
        self, evaluation: BatchLoop, make: Callable[[], Batches], *, is_shared: bool
    ) -> Iterator[Any]:
        """Before and after the loop over the steps there is no group, and each worker takes all batches."""
        with self._opened(), self._in_eval_mode(), self._gradients.keeping_buffers(), span("validate"):
            if not is_shared:
                batches = yield from self._share_of(evaluation, make(), 0, 1)
            for group in self._peers.attempts() if is_shared else ():
                with suppress(PeerFault):
                    agree_on(group, "an evaluation", None)
                    own = yield from self._share_of(evaluation, make(), group.rank, group.size)
                    batches = [each for share in agree_on(group, "an evaluation", own) for each in share]
                    self._peers.hold_and_commit(group)
        evaluation._add_means(batches)
        self._seed(f"after evaluation {self.made}", self._state.position.step)

    def repeat_admissions(self) -> None:
        """The last audit of a run that ends by `break`, after which the script computes no batch again.

        If all workers differ, the script has changed a setting of torch.
        """
        for group in self._peers.attempts() if self._job.train.is_audited else ():
            with suppress(PeerFault):
                repeats = agree_on(group, "the end of the loop", self._peers.repeats_admission())
                if any(repeats) and not all(repeats):
                    wrong = [
                        name
                        for name, is_right in zip(self._peers.names, repeats, strict=True)
                        if not is_right
                    ]
                    self._peers.go_back(ComputedWrongly(wrong, self._state.position.batches - 1))
                self._peers.hold_and_commit(group)

    @cached_property
    def _gradients(self) -> Gradients:
        """Made at the first loop, when the model is on its device."""
        return Gradients(
            self._state, may_share=self._job.transport == "auto", is_audited=self._job.train.is_audited
        )

    def _compute(self, step: BatchLoop, index: int, workers: int | None) -> Generator[Any, None, _Computed]:
        """With no `workers`, it is an audit."""
        state, gradients = self._state, self._gradients
        number, at = state.position.batches + index, state.position.step + 1
        with span("fetch", at):
            batch, rows = state.batches.get(index, workers) if workers else state.batches.get_again(index)
        gradients.begin_batch()
        self._seed(f"train {self.made}", number)
        with span("compute" if workers else "audit", at):
            is_skipped = number in self._job.train.skip_batches
            logged = (0.0, {}) if is_skipped else (yield from _logging(step, batch, rows))
            gradient = gradients.end_batch(logged[0], is_first=bool(workers and not index))
        is_spike = bool(
            workers and "loss" in logged[1] and self._losses[self.made].is_spike(logged[1]["loss"])
        )
        return _Computed(logged, gradient, is_spike, self._is_new)

    def _audit(
        self, step: BatchLoop, group: Group, batches: list[_Computed], is_last: bool
    ) -> Generator[Any, None, Audit]:
        """Every worker comes to the same requests. A worker's first step is audited before it counts."""
        train, first, workers = self._job.train, self._state.position.batches, self._peers.names
        suspects = [] if self._gradients.is_mean_finite() else list(range(first, first + len(batches)))
        if not train.is_audited:
            self.not_finite = suspects
            return Audit({})
        bad = set[int]()
        authors = {first + index: workers[index % group.size] for index in range(len(batches))}
        chosen = choose_batches(
            authors, train.audit, at_least_one=is_last or any(each.is_new for each in batches)
        )
        chosen += suspects
        chosen += (first + index for index, each in enumerate(batches) if each.is_spike)
        audit = Audit(
            {each: Vote(authors[each], batches[each - first].gradient[-1]) for each in chosen}, workers
        )
        try:
            while requests := audit.next_round(workers):
                own, is_finite = None, True
                if request := requests.get(workers[group.rank]):
                    own = (yield from self._compute(step, request.batch - first, None)).gradient[-1]
                    is_finite = not suspects or math.isfinite(self._gradients.norm())
                    if request.with_known_batch and not self._peers.repeats_admission():
                        own = workers[group.rank]
                results = agree_on(group, "an audit", (own, is_finite))
                for worker, (fingerprint, is_finite) in zip(workers, results, strict=True):
                    if worker in requests:
                        bad |= set() if is_finite else {requests[worker].batch}
                        audit.votes[requests[worker].batch].append(Vote(worker, fingerprint))
        except ComputedWrongly as wrong:
            self._peers.go_back(wrong)
        self.not_finite = sorted(bad) or suspects
        return audit

    def _note_for_replay(self, index: int, batch: _Computed) -> None:
        weight, values = batch.logged
        figures = finite_or_none({**values, "gradient_norm": self._gradients.norm()})
        place = {"number": self._state.position.batches + index, "weight": weight}
        self.replay.append(place | figures | {"records": self._state.batches.records(index)})

    def _share_of(
        self, evaluation: BatchLoop, batches: Batches, rank: int, workers: int
    ) -> Generator[Any, None, list[LoggedBatch]]:
        logged = []
        with closing(batches):
            for first in count(0, workers):
                wave = batches.next_step(workers)
                if rank < wave.batches:
                    batch, rows = batches.get(rank, workers)
                    self._seed("validate", first + rank)
                    logged.append((yield from _logging(evaluation, batch, rows)))
                if wave.ends_epoch:
                    break
        return logged

    @contextmanager
    def _opened(self) -> Iterator[None]:
        self.check_closed()
        self.is_open = True
        yield
        self.is_open = False

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        modes = {each: each.training for module in self._state.modules for each in module.modules()}
        for module in self._state.modules:
            module.eval()
        with torch.no_grad():
            yield
        for module in self._state.modules:
            module.train(modes[module])
        for module, mode in modes.items():
            module.training = mode

    def _seed(self, kind: str, number: int) -> None:
        seed_everything(batch_seed(self._job.seed or 0, kind, number))


def _logging(loop: BatchLoop, batch: Any, rows: int) -> Generator[Any, None, LoggedBatch]:
    """Give the script a batch. Returns what it has logged of it."""
    loop._batch = log = BatchLog(float(rows))
    try:
        yield batch
    finally:
        loop._batch = None
    return log.as_numbers()
