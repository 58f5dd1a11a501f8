"""A script's worker in a group that the coordinator forms again after each fault.

The script's thread calls the methods of `Peers`, and the service's thread the others. One lock orders them,
so that nothing is committed in a group once this worker has said, for the next, where it stands.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, NoReturn

import torch

from paceline.base.errors import PacelineError, PeerFault
from paceline.base.values import Json
from paceline.bus.keys import EVENTS_KEPT
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.checkpoint.shard_file import CheckpointReader, DamagedCheckpoint
from paceline.client.training.peers import BoundaryRequest, Peers, RestorableState
from paceline.collective.audit import ComputedWrongly
from paceline.collective.group import Group
from paceline.collective.state_transfer import PeerReader
from paceline.config.job import ScriptJob
from paceline.service.script_identity import overridden
from paceline.wire.messages.group import Join, Joined, Mustered
from paceline.wire.messages.scripts import ScriptDescribed, ScriptPhase
from paceline.wire.messages.shards import Position, ShardSlot

log = logging.getLogger(__name__)


class _JoinRequest(NamedTuple):
    order: Join
    group: Group
    answer: Future[Joined]


class ElasticPeers(Peers):
    def __init__(self, job: ScriptJob, on_change: Callable[[], object]) -> None:
        """`on_change` is called, from the script's thread, when there is news for the coordinator."""
        super().__init__()
        self.phase: ScriptPhase = "waiting"
        self.script: ScriptDescribed | None = None
        self.summary: Summary | None = None
        self.failure: Future[None] = Future()
        self.wrong: tuple[tuple[str, ...], int] | None = None
        self.rank = 1
        """Until the first group stands, it is 0 in the worker that has started first."""
        self.lines: deque[tuple[Json, int | None]] = deque(maxlen=EVENTS_KEPT)
        self._job, self._on_change, self._changed = job, on_change, threading.Condition()
        self._state: RestorableState | None = None
        self._slot: ShardSlot | None = None
        """None while its state is not the run's."""
        self._exchanges, self._holds_result, self._has_first_values = 0, False, True
        self._group: Group | None = None
        self._is_connected = False
        self._join_request: _JoinRequest | None = None

    @property
    def position(self) -> Position:
        return self._state.position if self._state else Position()

    @property
    def is_main(self) -> bool:
        return not self.rank

    def leave_group(self) -> Mustered:
        with self._changed:
            for group in filter(None, (self._group, self._join_request and self._join_request.group)):
                group.close()
            self._join_request, self.request = None, BoundaryRequest.TRAIN
            return Mustered(
                rank=self.rank,
                seat=self._slot,
                position=self.position.model_copy(update={"exchanges": self._exchanges}),
                has_gradient=self._holds_result,
                is_within_step=self.phase != "waiting",
            )

    def request_join(self, order: Join, group: Group) -> Future[Joined] | None:
        """None if it would have to go back, or skip ahead, which only a new process can."""
        is_loading = order.stored or order.plan.ranks[group.rank] in order.receivers
        with self._changed:
            can_keep = self._slot == order.seat or (self._slot is None and self._has_first_values)
            if not (self.phase == "waiting" if is_loading else can_keep):
                return None
            self._join_request = join = _JoinRequest(order, group, Future())
            if (
                self.phase != "waiting"
            ):  # The script may be busy for long, and takes it when it needs a group.
                join.answer.set_result(Joined())
                self.phase = "training" if self.phase == "broken" else self.phase
            self._changed.notify()
        return join.answer

    def resolve_settings(self, declared: ScriptJob) -> ScriptJob:
        return overridden(declared, self._job)

    def join(self, folder: RunFolder, script: ScriptDescribed, state: RestorableState) -> None:
        self.script, self._state = script, state
        self.wait_between_steps()

    def attempts(self) -> Iterator[Group]:
        assert self._group
        before = self._exchanges
        while self._exchanges == before:
            if self._group.is_closed:
                self._rejoin()
            elif not self._is_connected:
                self._connect(self._group)
            else:
                yield self._group
                if self._exchanges == before:
                    self._group.close()

    def hold(self) -> None:
        self._holds_result = True

    def commit(self) -> None:
        with self._changed:
            if not self._group or self._group.is_closed:
                raise PeerFault("the group was closed")
            self._exchanges, self._holds_result = self._exchanges + 1, False

    def wait_between_steps(self) -> None:
        with self._changed:
            if self._group and self._group.is_closed:
                return  # The next generation takes it to be within a step.
            self.phase = "waiting"
        self._on_change()
        while self.phase == "waiting":
            order, group, answer = self._take_join_request()
            try:
                self._exchange_state(order, group)
                with self._changed:
                    self.phase = "waiting" if group.is_closed else "training"
                answer.set_result(Joined())
            except DamagedCheckpoint as damage:
                answer.set_result(Joined(damage=str(damage)))
            except OSError as error:
                answer.set_result(Joined(problem=str(error)))

    def go_back(self, wrong: ComputedWrongly) -> NoReturn:
        self.wrong, self.phase = (wrong.trainers, wrong.batch), "disagreed"
        self._on_change()
        self._wait_for_ever()

    def publish(self, line: Json, total_steps: int | None) -> None:
        self.lines.append((line, total_steps))

    def end(self, summary: Summary) -> None:
        with self._changed:
            self.summary, self.phase = summary, "after the loop"
            self._slot = self._slot if self.is_main else None
        self._on_change()

    def skip_the_rest(self) -> NoReturn:
        self.phase = "ended"
        self._on_change()
        self._wait_for_ever()

    def fail(self, summary: Summary) -> None:
        self.summary = summary

    def exit(self, error: PacelineError) -> NoReturn:
        """The service reports the error, and ends the process."""
        self.failure.set_exception(error)
        self._wait_for_ever()

    def _wait_for_ever(self) -> NoReturn:
        while True:
            threading.Event().wait()

    def _take_join_request(self) -> _JoinRequest:
        with self._changed:
            while not self._join_request:
                self._changed.wait()
            join, self._join_request = self._join_request, None
            order, self._group, _ = join
            self.generation, self.rank, self._holds_result = order.plan.generation, self._group.rank, False
            self.names = order.plan.ranks
            if self._slot == order.seat and order.plan.ranks[self.rank] not in order.receivers:
                self._exchanges = order.position.commits
        torch.set_num_threads(order.plan.train.threads or 1)
        return join

    def _rejoin(self) -> None:
        """Within a step. The exchange in hand is committed if another worker has done so."""
        with self._changed:
            self.phase = "training" if self._join_request else "broken"
        self._on_change()
        self._take_join_request()
        self._is_connected = False

    def _connect(self, group: Group) -> None:
        """Only when it needs the group, since after the loop the others do not come."""
        assert self._state
        try:
            group.connect(self._state.device)
            self._is_connected = True
        except PeerFault:
            group.close()

    def _exchange_state(self, order: Join, group: Group) -> None:
        assert self._state
        ranks, state = order.plan.ranks, self._state
        group.connect(state.device)
        self._is_connected, source = True, "its own state"
        if order.stored or ranks[group.rank] in order.receivers:
            self._slot, self._has_first_values = None, False
            state.restore(CheckpointReader(order.stored) if order.stored else PeerReader(group, 0))
            source = "a checkpoint" if order.stored else "a peer"
        elif order.receivers and not group.rank:
            state.send(group, [ranks.index(each) for each in order.receivers])
        with self._changed:
            self._slot, self._exchanges = order.seat, order.position.commits
        log.info("rank %d of %d, at step %d, from %s", group.rank, group.size, state.position.step, source)
