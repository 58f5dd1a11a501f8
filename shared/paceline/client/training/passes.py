"""The two exchanges that give a script batches: a pass over a step's, and an evaluation."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import count
from typing import Any

import torch

from paceline.base.errors import InputError, PeerFault
from paceline.client.training.batches import Batches
from paceline.client.training.gradients import BatchGradient, Gradients
from paceline.client.training.peers import Peers, agree_on
from paceline.client.training.script_mistakes import LOOP_LEFT_EARLY
from paceline.client.training.script_state import ScriptState
from paceline.client.training.step import BatchLog, BatchLoop, LoggedBatch
from paceline.config.job import ScriptJob
from paceline.model.determinism import batch_seed, seed_everything
from paceline.service.spans import span


class Passes:
    def __init__(self, job: ScriptJob, state: ScriptState, peers: Peers) -> None:
        self._job, self._state, self._peers = job, state, peers
        self.is_open = False
        """It stays so if the script leaves an inner loop early."""
        self.made = 0
        """Passes over the current step."""

    def begin_step(self) -> None:
        self.made = 0
        self._gradients.clear()
        self._seed("step", self._state.position.step)

    def check_closed(self) -> None:
        if self.is_open:
            raise InputError(LOOP_LEFT_EARLY)

    def train(self, step: BatchLoop, size: int) -> Iterator[Any]:
        """Over the `size` batches of the current step, in waves of one for each worker."""
        gradients, number = self._gradients, self._state.position.step + 1
        with self._opened(), gradients.in_pass():
            for group in self._peers.attempts():
                with suppress(PeerFault):
                    fold, batches = gradients.fold_for(group), list[Any]()
                    for index in range(group.rank, size + -size % group.size, group.size):
                        own = None
                        if index < size:
                            with span("fetch", number):
                                batch, rows = self._state.batches.get(index, group.size)
                            gradients.begin_batch()
                            self._seed(f"train {self.made}", self._state.position.batches + index)
                            with span("compute", number):
                                logged = yield from _logging(step, batch, rows)
                                own = logged, gradients.end_batch(logged[0], is_first=not index)
                        with span("reduce", number):
                            wave = agree_on(group, "the batches of a step", own)
                            fold.fold_wave([each[1][0] if each else fold.note(0, ()) for each in wave])
                        batches += filter(None, wave)
                    with span("reduce", number):
                        fold.finish()
                        self._peers.hold_and_commit(group)
            gradients.end_pass(
                [BatchGradient(*each) for _, each in batches], [each[0] for each, _ in batches]
            )
        step._add_means([each for each, _ in batches])
        self.made += 1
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

    @cached_property
    def _gradients(self) -> Gradients:
        """Made at the first loop, when the model is on its device."""
        return Gradients(self._state, may_share=self._job.transport == "auto")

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
