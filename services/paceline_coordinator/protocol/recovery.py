"""Brings a generation to where it can train, and then says when it can go no further. No I/O.

    FENCING       every live shard refuses older generations from now on, and says what it holds
    CATCHING_UP   the shards have survived; those that missed the last `Apply` get it
    LOADING       or else new holders are chosen, and load the restore point
    READY         `Steps` trains, and the holders are watched

Its rules:
- Nothing is decided from a shard before it is fenced. After that, no earlier coordinator can change it.
- Shards survive only together: a copy of each of those that were loaded at once, for this run. They must
  stand at the last checkpoint or later, which replaced shards that wake up do not, and past step 0, before
  which their first values may be half written. They outlive Redis, unless it had their steps' only metrics.
- Survivors that hold unsaved steps are kept, even if one is leaving or their number is to change. They hand
  over later, through a checkpoint.
- A member that is leaving is dismissed only when it holds nothing that the job needs.
- A holder that has left ends the generation. One that is silent ends it only if a spare is ready, or
  its shard has another copy.
- A checkpoint that turns out damaged ends the generation, and the next starts from the one before.
"""

import enum
from collections.abc import Container, Iterable
from typing import TypeVar, cast

from paceline.base.errors import JobError
from paceline.base.events import Event, EventKind
from paceline.bus.membership import Membership
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import (
    Applied,
    Apply,
    Damaged,
    Dismiss,
    Fence,
    Load,
    Position,
    ShardSlot,
    ShardState,
)
from paceline.wire.messages.training import Initialize, Initialized, JobPlan
from paceline_coordinator.protocol.actions import Ask, MemberLost, Regroup
from paceline_coordinator.protocol.pinned_run import PinnedRun
from paceline_coordinator.protocol.recovery_history import RecoveryHistory, RestoreFailed, RestorePoint
from paceline_coordinator.protocol.shard_assignment import Holders, ShardAssignment, furthest, whole_set
from paceline_coordinator.protocol.shard_copies import CopyFilling

M = TypeVar("M", bound=Message)

_SILENCE_SECONDS = 3.0
"""How long a member may be silent while its answer is awaited, or while a spare could take its place."""
_REMIND_SECONDS = 10.0
_GATHER_SECONDS = 10.0
"""How long shards that are to be loaded wait for their further copies."""


class RecoveryPhase(enum.Enum):
    FENCING = enum.auto()
    CATCHING_UP = enum.auto()
    LOADING = enum.auto()
    READY = enum.auto()


class Recovery:
    plan: JobPlan
    filling: CopyFilling

    def __init__(
        self,
        run: PinnedRun,
        fence: Fence,
        bus_id: str,
        restore: RestorePoint,
        history: RecoveryHistory,
        membership: Membership,
    ) -> None:
        self.phase = RecoveryPhase.FENCING
        self.position, self.has_loaded = restore.position, False
        self.committed = restore.last_saved_step
        """The last step that needs no checkpoint; -1 if even step 0 does."""
        self.restore = restore
        self._run, self._fence, self._history, self._membership = run, fence, history, membership
        self._slot = ShardSlot(run=run.digest, bus=bus_id, loaded_in=fence.generation)
        self._bus_id, self._has_announced = bus_id, False
        self._was_running = any(0 < beat.generation < fence.generation for beat in membership.known())
        self._assignment = ShardAssignment(membership, self._copies)
        self._began: float | None = None
        self._answers: dict[tuple[str | None, type], Message | None] = {}
        self._waiting: dict[str, tuple[float, float]] = {}
        """By what is awaited: since when, and when that was last said."""
        self._actions: list[Ask | Outgoing | Event] = []

    @property
    def is_ready(self) -> bool:
        return self.phase is RecoveryPhase.READY

    @property
    def shards(self) -> list[str]:
        """Every copy of each."""
        return self._assignment.members

    def on_message(self, ask: Ask, answer: Message) -> None:
        self._answers[ask.member, type(ask.request)] = answer

    def advance(self, now: float) -> list[Ask | Outgoing | Event]:
        """Raises Regroup if another generation must take over."""
        try:
            if self.phase is RecoveryPhase.FENCING:
                self._choose_holders(now)
            if self.phase is RecoveryPhase.CATCHING_UP:
                self._catch_up()
            if self.phase is RecoveryPhase.LOADING and self._load():
                self._end_loading()
        except DamagedCheckpoint as damage:
            if not self.restore.checkpoint:
                raise
            self._history.damaged.add(self.restore.checkpoint)
            raise RestoreFailed(self.restore.checkpoint, str(damage)) from None
        if self.phase is not RecoveryPhase.FENCING:
            self._watch_holders(now)
        if self.is_ready:
            self._actions += self.dismissals(but=self.plan.holders)
            is_whole = not (self.filling.waiting or self._assignment.lacks_copy)
            if self.plan.copies and is_whole and not self._has_announced:
                self._has_announced = True
                self._actions.append(Event(f"every shard has {self._copies} copies"))
        actions, self._actions = self._actions, []
        return actions

    def must_hand_over(self) -> bool:
        """Whether the holders should write a checkpoint, so that the next generation can have others."""
        return self._must_change_shards()

    def must_regroup(self) -> bool:
        """Whether the next generation should have other holders, which takes no checkpoint."""
        can_add_copy = self._assignment.lacks_copy and self._assignment.has_spare
        return can_add_copy or not set(self.shards).isdisjoint(self._leaving("params"))

    def export_orders(self, position: Position, stored: Stored) -> dict[str, Load]:
        """They give the shards other weights than the last step's, which no generation goes on from."""
        orders = self._load_orders(self._slot.model_copy(update={"run": "export"}), position, stored)
        return {shard.member: orders[shard.member] for shard in self.plan.shards}

    def dismissals(self, but: Container[str] = ()) -> list[Outgoing]:
        """Shards and ranks that are leaving wait for these before they go."""
        leaving = (each for each in self._leaving("params") + self._leaving("trainer") if each not in but)
        return [Outgoing(member, Dismiss(generation=self._fence.generation)) for member in leaving]

    @property
    def _shards_wanted(self) -> int:
        return self._history.shards_wanted

    @property
    def _copies(self) -> int:
        return self._run.job.replicas.copies

    def _must_change_shards(self) -> bool:
        if self._assignment.would_lose_a_shard(without={*self._leaving("params"), *self.filling.waiting}):
            return True
        shards = len(self._assignment.holders)
        return 0 < shards != self._shards_wanted <= len(self._membership.working("params"))

    def _choose_holders(self, now: float) -> None:
        self._began = now if self._began is None else self._began
        states = self._ask_all("params", self._fence, ShardState)
        if (
            states is None
            or self._keep_survivors(list(states.values()))
            or self._may_be_late(states.values())
        ):
            return
        self._actions += self.dismissals()
        staying = self._assignment.staying(states.values())
        if len(staying) < self._shards_wanted:
            reminder = f"waiting for the params service: {len(staying)} of {self._shards_wanted} ready"
            self._wait_for("a shard", now, reminder)
            return
        if len(staying) < self._shards_wanted * self._copies and now - self._began < _GATHER_SECONDS:
            return
        if self.restore.error:
            raise self.restore.error
        self._assignment.choose(self._shards_wanted, staying)
        self._make_plan()
        if self._choose_ranks(now):
            self._actions += filter(None, [self.restore.note])
            self.phase = RecoveryPhase.LOADING

    def _may_be_late(self, states: Iterable[ShardState]) -> bool:
        """Shards find a new Redis one by one."""
        membership = self._membership
        return any(each.seat and each.seat.bus != self._bus_id for each in states) and any(
            beat.service == "params"
            and not membership.is_live(beat.member)
            and membership.silence(beat.member) < _GATHER_SECONDS
            for beat in membership.known()
        )

    def _keep_survivors(self, states: list[ShardState]) -> bool:
        """Whether the generation goes on from what they hold, or that is not known yet."""
        if survivors := self._survivors(states):
            self._keep(survivors, states)
            reached = furthest(self._assignment.survivors).position.step
            if self.committed < reached or not self._must_change_shards():
                self.phase = RecoveryPhase.CATCHING_UP
        return self.phase is RecoveryPhase.CATCHING_UP

    def _survivors(self, states: Iterable[ShardState]) -> Holders:
        ours = [(state.seat, state) for state in states if state.seat and state.seat.run == self._slot.run]
        # A spare that a replaced coordinator has loaded is no reason to give up those that have trained.
        _, newest = max(((state.pushed_in > 0, slot.loaded_in) for slot, state in ours), default=(False, 0))
        together = [
            state
            for slot, state in ours
            if slot.loaded_in == newest and (slot.bus == self._bus_id or self.restore.has_later_metrics)
        ]
        return whole_set(together, max(self.committed, 1))

    def _keep(self, survivors: Holders, states: list[ShardState]) -> None:
        self._assignment.keep(survivors, states)
        self._make_plan()

    def _make_plan(self) -> None:
        plan = self._run.plan(self._fence.generation, [own[0].endpoint for own in self._assignment.holders])
        self.plan = plan.model_copy(update={"copies": self._assignment.further_copies})
        self.filling = CopyFilling(self.plan, self.position, 0)

    def _choose_ranks(self, now: float) -> bool:
        """Whether the plan has all its holders. Here the shards are the only ones."""
        return True

    def _catch_up(self) -> None:
        ahead = furthest(self._assignment.survivors)
        if self._catch_up_shards(ahead.position, ahead.last_apply):
            self._go_on_from(ahead.position, "shards")

    def _catch_up_shards(self, position: Position, last: Apply | None) -> bool:
        """A shard that missed the last `Apply` still holds the gradient that it applies."""
        answers: list[Message | None] = []
        survivors = self._assignment.survivors
        if self.filling.waiting and (slot := survivors[0].seat):
            loads = self._load_orders(slot, position, None)
            answers += (
                self._ask(each, loads[each].model_copy(update={"awaits_fill": True}), ShardState)
                for each in sorted(self.filling.waiting)
            )
        if last:
            order = last.model_copy(update={"generation": self._fence.generation})
            behind = [each.shard for each in survivors if each.position.progress < last.position.progress]
            answers += (self._ask(shard, order, Applied) for shard in behind)
        return None not in answers

    def _go_on_from(self, position: Position, holders: str) -> None:
        self.position, self.phase, step = position, RecoveryPhase.READY, position.step
        dense = (
            0
            if self.plan.ranks
            else sum(each.count * 4 for each in self._run.tensors if each.role != "frozen")
        )
        self.filling = CopyFilling(self.plan, position, dense)
        if self.restore.checkpoint and self.restore.stored:
            self.filling.offer(self.restore.position, self.restore.stored)
        self._actions.append(
            Event(f"going on from step {step}, which the {holders} still hold", "resume", step)
        )

    def _load(self) -> bool:
        """Whether every holder has its first values."""
        if not self._load_shards():
            return False
        if (stored := self.restore.stored) and not stored.fresh:
            return True
        return bool(
            self._ask(None, Initialize(plan=self.plan, only=stored.fresh if stored else ()), Initialized)
        )

    def _load_shards(self) -> bool:
        answers = []
        for shard, order in self._load_orders(self._slot, self.position, self.restore.stored).items():
            answers.append(answer := self._ask(shard, order, ShardState))
            if isinstance(answer, Damaged):
                raise DamagedCheckpoint(answer.cause)
        return None not in answers

    def _load_orders(self, slot: ShardSlot, position: Position, stored: Stored | None) -> dict[str, Load]:
        order = Load(
            generation=self._fence.generation,
            tensors=() if self.plan.ranks else self._run.tensors,
            tables=self._run.tables,
            optimizer=self._run.stepper,
            mode=self.plan.train.mode,
            position=position,
            stored=stored,
            averages=bool(self.plan.train.ema_decay),
            tracks_changes=bool(self._run.delta_seconds),
        )
        holders = self._assignment.holders
        places = ({"index": index, "count": len(holders)} for index in range(len(holders)))
        return {
            each.shard: order.model_copy(update={"seat": slot.model_copy(update=place)})
            for own, place in zip(holders, places, strict=True)
            for each in own
        }

    def _end_loading(self) -> None:
        self.phase, self.has_loaded, step = RecoveryPhase.READY, True, self.position.step
        # Members that have known an earlier generation are going back, and not starting again.
        kind: EventKind = "rollback" if self._was_running and self._history.step != step else "resume"
        self.committed = step
        if self.restore.checkpoint:
            self._actions.append(Event(f"resuming from the checkpoint of step {step}", kind, step))
        elif self.restore.stored:
            self.committed = -1
        elif self._fence.generation > 1:
            self._actions.append(Event("starting from step 0, as there is no checkpoint yet", kind, step))

    def _watch_holders(self, now: float) -> None:
        membership = self._membership
        for holder in self.plan.holders:
            if left := membership.departure(holder):
                raise MemberLost(holder, left)
        copies_of = {each.shard: own for own in self._assignment.holders for each in own}
        has_spare = self._assignment.has_spare
        for shard, own in copies_of.items():
            if has_spare and membership.silence(shard) > _SILENCE_SECONDS:
                raise Regroup(f"{shard} is silent, and a spare is ready")
            filled = (each.shard for each in own if each.shard not in self.filling.waiting)
            if not membership.is_live(shard) and any(map(membership.is_live, filled)):
                raise Regroup(f"{shard} is silent, and its shard has another copy")
            if membership.is_live(shard):
                self._waiting.pop(shard, None)
            else:
                self._wait_for(shard, now)

    def _ask(self, member: str | None, request: Message, expect: type[M]) -> M | None:
        """The answer, once it has come."""
        if (key := (member, type(request))) not in self._answers:
            self._answers[key] = None
            self._actions.append(Ask(member, request, expect))
        if member and not self._answers[key] and self._membership.silence(member) > _SILENCE_SECONDS:
            raise MemberLost(member, self._membership.departure(member))
        return cast(M | None, self._answers[key])

    def _ask_all(self, service: str, request: Message, expect: type[M]) -> dict[str, M] | None:
        """The answers of its live members, once all have come."""
        ready = [beat.member for beat in self._membership.live(service) if beat.ready]
        answers = {member: answer for member in ready if (answer := self._ask(member, request, expect))}
        return answers if len(answers) == len(ready) else None

    def _wait_for(self, awaited: str, now: float, reminder: str = "") -> None:
        since, said = self._waiting.setdefault(awaited, (now, now + 3 - _REMIND_SECONDS))
        if now - since > (patience := self._run.job.launch.patience_seconds):
            raise JobError(
                f"the job has waited {patience} s (launch.patience_seconds) for {awaited}. "
                "Start all services again, and it resumes from its last checkpoint."
            )
        if reminder and now - said >= _REMIND_SECONDS:
            self._waiting[awaited] = since, now
            self._actions.append(Event(reminder))

    def _leaving(self, service: str) -> list[str]:
        return [beat.member for beat in self._membership.live(service) if beat.leaving]
