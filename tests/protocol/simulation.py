"""The coordinator's and the shards' real state machines, joined in memory by a network that does its worst.

Only trainers and I/O are simulated. This file stands for the coordinator's shell, and kills members.
"""

import random
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from paceline.bus.membership import Membership
from paceline.checkpoint.store import CheckpointId
from paceline.data.splits.held_out_parts import HeldOutPart
from paceline.wire.message import Outgoing
from paceline.wire.messages.members import Heartbeat, Left
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import (
    Fence,
    Save,
)
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.protocol.actions import Ask, Commit, RecordMetrics, Regroup, Validate
from paceline_coordinator.protocol.checkpoint_schedule import CheckpointSchedule
from paceline_coordinator.protocol.recovery import Recovery
from paceline_coordinator.protocol.recovery_history import RecoveryHistory, RestorePoint
from paceline_coordinator.protocol.steps import Steps
from tests.protocol.network import Network
from tests.protocol.simulated_job import TRAIN, batch_info, pinned_run
from tests.protocol.simulated_shards import Files, Shards
from tests.protocol.simulated_trainers import ShardedRanks, Trainers


@cache
def heartbeat(member, service):
    return Heartbeat(member=member, service=service, host="", pid=0, ready=True)


@dataclass
class Leader:
    """One generation of a coordinator."""

    name: str
    recovery: Recovery
    history: RecoveryHistory
    asks: dict = field(default_factory=dict)
    """Each unanswered request, with when it is next sent."""
    steps: Steps | None = None
    schedule: CheckpointSchedule | None = None
    next_batch: int = 0
    lines: list = field(default_factory=list)
    commits: list = field(default_factory=list)


class Request(NamedTuple):
    leader: Leader
    ask: Ask


class Reply(NamedTuple):
    ask: Ask
    answer: object


class Simulation:
    def __init__(self, seed, faults, trainers, shards, mode="sync", copies=1, parallel="ddp"):
        self.pinned = pinned_run(mode, trainers, copies, parallel)
        self.mode = mode_of(self.pinned.train)
        self.rng, self.faults, self.shard_count = random.Random(seed), faults, shards
        self.network, self.membership, self.files = Network(self.rng, faults), Membership(), Files()
        self.seen, self.generation, self.names = self.network.seen, 0, 0
        self.leaders, self.lines, self.checkpoints, self.has_a_holder_lived = [], [], {}, False
        self.shards = Shards(self.network, self.files)
        kind = ShardedRanks if parallel == "fsdp" else Trainers
        self.trainers = kind(self.network, self.files, self.shards, mode)
        for _ in range(trainers):
            self.trainers.start(self.name("trainer"))
        for _ in range(shards * copies):
            self.shards.start(self.name("shard"))
        self.take_over()

    @property
    def now(self):
        return self.network.now

    def run(self):
        while not (self.leaders[-1].steps and self.leaders[-1].steps.is_finished):
            self.network.now += 0.05
            assert self.now < 3000, "the job hangs"
            self.misbehave()
            for service, members in (("trainer", self.trainers), ("params", self.shards)):
                for member in members:
                    self.membership.observe(heartbeat(member, service), self.now)
            self.deliver()
            for trainer in self.trainers.values():
                if trainer.work and self.rng.random() > self.faults.delay:
                    next(trainer.work, None)
            for leader in self.leaders:
                try:
                    self.drive(leader)
                except Regroup:
                    is_newest = leader is self.leaders[-1]
                    self.leaders = [each for each in self.leaders if each is not leader]
                    if is_newest:
                        self.take_over(leader.history)
        return b"".join(self.files[file.name][0].data for file in self.checkpoints[TRAIN.steps][1])

    def name(self, kind):
        self.names += 1
        return f"{kind}-{self.names}"

    def misbehave(self):
        if self.rng.random() < self.faults.trainer_death:
            self.kill_one(self.trainers)
            self.trainers.start(self.name("trainer"))
        if self.rng.random() < self.faults.shard_death and self.may_lose_a_shard():
            self.kill_one(self.shards)
            self.shards.start(self.name("shard"))
        if self.rng.random() < self.faults.takeover:
            self.seen["takeovers"] += 1
            self.take_over()
        if self.faults.newcomer and self.rng.random() < self.faults.newcomer:
            self.trainers.start(self.name("trainer"))

    def may_lose_a_shard(self):
        """With copies, only while no shard could lose its last."""
        recovery = self.leaders[-1].recovery
        is_whole = (
            recovery.is_ready and set(recovery.shards) == self.shards.keys() and not recovery.filling.waiting
        )
        return is_whole or self.pinned.job.replicas.copies == 1

    def kill_one(self, members):
        """Only a launcher would tell of it."""
        del members[dead := self.rng.choice(sorted(members))]
        recovery = self.leaders[-1].recovery
        self.seen["dead holders"] += recovery.is_ready and dead in recovery.plan.holders
        furthest = [
            each for each in self.trainers.values() if each.seat and each.position.step >= len(self.lines)
        ]
        self.has_a_holder_lived &= bool(furthest)
        if self.rng.random() < 0.5:
            self.membership.observe(Left(member=dead), self.now)

    def deliver(self):
        for to, message in self.network.arrivals():
            for members in (each for each in (self.shards, self.trainers) if to in each):
                if not isinstance(message, Request):
                    members.on_message(to, message)
                elif answer := members.answer(to, message.ask.request):
                    self.network.send(message.leader.name, Reply(message.ask, answer))
            for leader in (each for each in self.leaders if each.name == to):
                if isinstance(message, Reply):
                    leader.asks.pop(id(message.ask), None)
                    leader.recovery.on_message(*message)
                elif leader.steps:
                    leader.steps.on_message(message, self.now)

    def take_over(self, history=None):
        """The last coordinator runs on, as one that was frozen would, until the next takeover."""
        self.generation += 1
        restore, history = RestorePoint(), history or RecoveryHistory(self.shard_count)
        if self.checkpoints:
            step = max(self.checkpoints)
            position, files = self.checkpoints[step]
            restore = RestorePoint(step, CheckpointId(step, 0), position, Stored(folder="", files=files))
        fence = Fence(generation=self.generation, coordinator=f"coordinator-{self.generation}")
        recovery = self.mode.recovery(self.pinned, fence, "", restore, history, self.membership)
        self.leaders = [*self.leaders[-1:], Leader(fence.coordinator, recovery, history)]

    def drive(self, leader):
        for ask in (action for action in leader.recovery.advance(self.now) if isinstance(action, Ask)):
            leader.asks[id(ask)] = ask, self.now
        for ask, due in list(leader.asks.values()):
            if due <= self.now:
                leader.asks[id(ask)] = ask, self.now + 0.3
                self.network.send(ask.member or self.rng.choice(sorted(self.trainers)), Request(leader, ask))
        if leader.recovery.is_ready:
            self.train(leader if leader.steps else self.begin_training(leader))

    def begin_training(self, leader):
        if leader is not self.leaders[-1]:
            raise Regroup("a later generation has been claimed")
        recovery = leader.recovery
        plan, position = recovery.plan, recovery.position
        self.seen["rollbacks"] += recovery.has_loaded and bool(self.lines)
        self.seen["steps made again"] += len(self.lines[position.step :])
        if recovery.has_loaded:
            self.seen["first values built again"] += bool(self.lines) and not recovery.restore.stored
            self.seen["needless rollbacks"] += bool(plan.ranks and self.lines) and self.has_a_holder_lived
        self.has_a_holder_lived = True
        leader.lines = self.lines = self.lines[: position.step]
        leader.next_batch = (position.cursor or {"next": 0})["next"]

        def order(step):
            return Save(generation=plan.generation, step=step, folder="")

        leader.schedule = CheckpointSchedule(plan.owners, order, 3, recovery.committed, self.now)
        start = {"position": position, "recorded": len(self.lines), "now": self.now}
        parts = self.mode.updates, self.mode.dealer(plan, leader.name), leader.schedule
        leader.steps = Steps(
            plan,
            *parts,
            held_out=[HeldOutPart("validation")],
            previews=False,
            filling=recovery.filling,
            **start,
        )
        return leader

    def train(self, leader):
        while leader.steps.updates.wants_batch and self.rng.random() > self.faults.delay:
            leader.steps.updates.offer(batch_info(leader.next_batch))
            leader.next_batch += 1
        if leader.commits and self.rng.random() > self.faults.delay:
            if leader is not self.leaders[-1]:
                raise Regroup("a later generation has been claimed")
            commit = leader.commits.pop()
            self.checkpoints[commit.position.step] = (commit.position, commit.files)
            leader.schedule.finish(None, self.now)
            leader.recovery.filling.offer(commit.position, Stored(folder="", files=commit.files))
        leader.steps.halting |= leader.recovery.must_hand_over()
        leader.steps.pausing = leader.recovery.must_regroup()
        for action in leader.steps.advance(self.membership, self.now):
            match action:
                case Outgoing():
                    self.network.send(*action)
                case RecordMetrics():
                    leader.lines.append(action.line | {"seconds": 0})
                case Commit():
                    leader.commits.append(action)
                case Validate():
                    for offered in (batch_info(1000), batch_info(1001), None):
                        leader.steps.validation.offer(offered)
        if leader.steps.is_halted or leader.steps.is_paused:
            raise Regroup("the job is changing its size")
