"""Recovery in `allreduce` mode, where a group of trainers, its ranks, holds the dense weights. No I/O.

Shards hold only the sparse tables, and with none there are no shards. To the rules of `Recovery` this adds:
- Under FSDP a slice dies with its rank, so the group always starts from a checkpoint.
- Otherwise one living rank is enough, with the shards that it was loaded with. A rank that missed the last
  `Apply` still holds its gradient, and any other trainer gets the state from the first rank.
- A script's ranks first finish the step that they are in. Only the generation after that takes in newcomers.
- A group that starts from a checkpoint waits a while for the trainers that are expected.
- A rank that is leaving is dismissed once another rank, or a checkpoint, has its state.
"""

import math
from typing import Any

from paceline.base.events import Event
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.wire.messages.group import Join, Joined, Muster, Mustered
from paceline.wire.messages.shards import Position, ShardState
from paceline_coordinator.protocol.actions import GroupBroken, Regroup
from paceline_coordinator.protocol.recovery import Recovery, RecoveryPhase

_GATHER_SECONDS = 20.0
_ABSENT_SECONDS = 5.0
"""How long a rank may be silent before the group goes on without it, if no step's time is known."""
_LEAST_SILENCE, _MOST_SILENCE = 2.0, 30.0
_REMIND_SECONDS = 10.0


class GroupRecovery(Recovery):
    _gathering_since = _reminded_at = math.inf

    def must_hand_over(self) -> bool:
        return self._must_change_shards() or self._must_change_ranks()

    def must_regroup(self) -> bool:
        return False

    def _must_change_ranks(self) -> bool:
        """Whether one is leaving, or there is room for a newcomer."""
        trainers, ranks = self._membership.working("trainer"), self.plan.ranks
        if any(rank in ranks for rank in self._leaving("trainer")):
            self._history.ranks_expected = len(trainers)
            return True
        return len(ranks) < min(len(trainers), self.plan.train.batches_per_step)

    @property
    def _muster(self) -> Muster:
        return Muster(generation=self._fence.generation)

    @property
    def _shards_wanted(self) -> int:
        return self._history.shards_wanted if self._run.tables else 0

    def _keep_survivors(self, states: list[ShardState]) -> bool:
        return False

    def _choose_ranks(self, now: float) -> bool:
        coming = self._membership.staying("trainer")
        if not (ready := self._membership.working("trainer")):
            if not 0 <= now - self._reminded_at < _REMIND_SECONDS:
                self._reminded_at = now
                reminder = "the trainers are starting" if coming else "waiting for the trainer service"
                self._actions.append(Event(reminder))
            self._gathering_since = math.inf
            return False
        self._gathering_since = min(self._gathering_since, now)
        places = {each: place for each in ready if (place := self._ask(each, self._muster, Mustered))}
        expected = self._history.ranks_expected or self._run.job.replicas.trainer or 1
        expected -= sum(bool(beat.left_out) for beat in self._membership.live("trainer"))
        most = self.plan.train.batches_per_step
        wanted = min(max(expected, len(coming), *(place.world or 0 for place in places.values())), most)
        is_complete = len(ready) >= wanted or now - self._gathering_since > _GATHER_SECONDS
        if len(places) < len(ready) or not is_complete:
            return False
        ranks = sorted(ready, key=lambda each: places[each].rank or 0)[:most]
        self.plan, self._history.ranks_expected = (
            self.plan.model_copy(update={"ranks": tuple(ranks)}),
            len(ranks),
        )
        return True

    def _load(self) -> bool:
        """With nothing stored, the first values are those that the first rank has built."""
        receivers = () if self.restore.stored else self.plan.ranks[1:]
        has_joined = self._join(
            self.position, stored=self.restore.stored, seat=self._slot, receivers=receivers
        )
        return self._load_shards() and has_joined

    def _join(self, position: Position, **state: Any) -> bool:
        order = Join(plan=self.plan, coordinator=self._fence.coordinator, position=position, **state)
        answers = {rank: self._ask(rank, order, Joined) for rank in self.plan.ranks}
        for rank, answer in answers.items():
            if answer and answer.damage:
                raise DamagedCheckpoint(answer.damage)
            if answer and answer.problem:
                raise GroupBroken(f"{rank} could not join the group: {answer.problem}")
        return all(answers.values())

    def _end_loading(self) -> None:
        self._announce_group()
        super()._end_loading()
        if self.plan.train.shards_the_model and not self.restore.checkpoint:
            self.committed = -1  # A checkpoint of the first values spares the next group a new build.

    def _announce_group(self) -> None:
        parallel = self.plan.train.parallel.upper()
        self._actions.append(Event(f"{len(self.plan.ranks)} trainers form the group, under {parallel}"))

    def _watch_holders(self, now: float) -> None:
        super()._watch_holders(now)
        for rank in self.plan.ranks:
            if self._membership.silence(rank) > self._longest_silence:
                self._history.ranks_expected = max(len(self.plan.ranks) - 1, 1)
                raise Regroup(f"{rank} is silent")

    @property
    def _longest_silence(self) -> float:
        return _ABSENT_SECONDS


class ReplicatedRecovery(GroupRecovery):
    _ahead: Mustered | ShardState

    def must_hand_over(self) -> bool:
        """Also when every rank is leaving, and there is nobody to take the state from them."""
        return self._must_change_shards() or (
            self._must_change_ranks() and not self._membership.working("trainer")
        )

    def must_regroup(self) -> bool:
        return self._must_change_ranks() or Recovery.must_regroup(self)

    def _keep_survivors(self, states: list[ShardState]) -> bool:
        if (answers := self._ask_all("trainer", self._muster, Mustered)) is None:
            return True
        survivors = self._survivors(states) if self._run.tables else []
        shards = [each for own in survivors for each in own]
        holders = self._last_loaded(answers, shards)
        if not holders:
            return self._may_a_holder_be_late()
        self._ahead = max([*holders.values(), *shards], key=lambda each: each.position.commits)  # type: ignore[attr-defined,assignment]
        reached = self._ahead.position.progress
        survivors = [
            [each for each in own if each.has_gradient or each.position.progress == reached]
            for own in survivors
        ]
        if not all(survivors):
            return False
        self._keep(survivors, states)
        step, staying = self._ahead.position.step, self._membership.working("trainer")
        current = [
            each
            for each, held in sorted(holders.items(), key=lambda entry: entry[1].rank or 0)
            if self._ahead.position.commits - held.position.commits in (0, held.has_gradient)
        ]
        if step < self.committed or not current:
            return self._may_a_holder_be_late()
        is_saved = step == self.committed and not holders[current[0]].is_within_step
        if is_saved and (self._must_change_shards() or not staying):
            return False
        self._slot = holders[current[0]].seat or self._slot
        sources = [each for each in current if each in staying] or current[:1]
        most = max(self.plan.train.batches_per_step, 1 if sources[0] in staying else 2)
        newcomers = [] if any(holders[each].is_within_step for each in sources) else staying
        ranks = list(dict.fromkeys([*sources, *newcomers]))[:most]
        self._receivers = tuple(each for each in ranks if each not in current)
        self.plan, self._history.ranks_expected = (
            self.plan.model_copy(update={"ranks": tuple(ranks)}),
            len(ranks),
        )
        self.phase = RecoveryPhase.CATCHING_UP
        return True

    def _last_loaded(self, answers: dict[str, Mustered], shards: list[ShardState]) -> dict[str, Mustered]:
        """The trainers whose state comes from the same load as all else that is kept."""
        loads = {
            each: held.seat.loaded_in
            for each, held in answers.items()
            if held.seat and held.seat.run == self._slot.run
        }
        newest = max(loads.values(), default=0)
        if self._run.tables and [each.seat.loaded_in for each in shards[:1] if each.seat] != [newest]:
            return {}
        return {each: answers[each] for each in loads if loads[each] == newest}

    def _may_a_holder_be_late(self) -> bool:
        """A trainer that has fallen silent may yet be heard again, with unsaved steps."""
        membership = self._membership
        known = (beat.member for beat in membership.known() if beat.service == "trainer" and beat.generation)
        return any(
            not membership.is_live(each) and membership.silence(each) < _GATHER_SECONDS for each in known
        )

    def _catch_up(self) -> None:
        position, last = self._ahead.position, self._ahead.last_apply
        has_joined = self._join(
            position, stored=None, seat=self._slot, receivers=self._receivers, last_apply=last
        )
        if self._catch_up_shards(position, last) and has_joined:
            self._announce_group()
            self._go_on_from(position, "trainers")

    @property
    def _longest_silence(self) -> float:
        """Heartbeats go on in a slow batch. Leaving a rank out costs a step, so this follows its time."""
        if not self.position.step:
            return _ABSENT_SECONDS
        return min(max(3 * self.position.seconds / self.position.step, _LEAST_SILENCE), _MOST_SILENCE)
