"""The coordinator's and the shards' real state machines, joined in memory by a network that does its worst.

Only trainers and I/O are simulated. In `sync` mode a gradient depends on the weights at the moment when each
shard is read, so any step that took in a stale, torn or repeated push ends with other weights. In the other
modes a batch's gradient is 1 at the batch's own number, so the weights count how often each was applied.
"""

import random
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from paceline.bus.membership import Membership
from paceline.channel.memory import allocate
from paceline.checkpoint.run_folder import Pins
from paceline.checkpoint.store import CheckpointId
from paceline.config.job import Job
from paceline.config.optimizer import OptimizerConfig
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig
from paceline.data.feed.batch_info import BatchInfo
from paceline.data.held_out_parts import HeldOutPart
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.dense.table import DenseTable
from paceline.wire.array import Array
from paceline.wire.message import Outgoing
from paceline.wire.messages.data import BatchRef, RowRange
from paceline.wire.messages.group import Join, Joined, Muster, Mustered
from paceline.wire.messages.members import Heartbeat, Left
from paceline.wire.messages.model import Described, ModelIdentity, ShardFile, Stored
from paceline.wire.messages.parameters import Accepted, Push
from paceline.wire.messages.shards import (
    Applied,
    Apply,
    AskFolded,
    Endpoint,
    Fence,
    Fill,
    Filled,
    Folded,
    Load,
    Position,
    Save,
    Saved,
    Snapped,
)
from paceline.wire.messages.training import Deal, Done, Dropped, Figures, Initialize, Initialized
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.protocol.actions import Ask, Commit, RecordMetrics, Regroup, Validate
from paceline_coordinator.protocol.checkpoint_schedule import CheckpointSchedule
from paceline_coordinator.protocol.pinned_run import PinnedRun
from paceline_coordinator.protocol.recovery import (
    Recovery,
    RecoveryHistory,
    RestorePoint,
)
from paceline_coordinator.protocol.steps import Steps
from paceline_params.job.shard import Shard
from paceline_params.job.sparse import SparseTables

SIZE = 9000
TENSORS = (TensorSpec(name="w", dtype="float32", shape=(SIZE,), optimizer={"lr": 0.1, "momentum": 0.9}),)
TRAIN = TrainConfig(
    steps=8, batches_per_step=3, checkpoint_every=3, validate_every=4, max_staleness=3, local_steps=3
)
OPTIMIZER = OptimizerConfig(name="sgd", clip_norm=20.0, warmup_steps=3)
ROW = RowRange(chunk=0, start=0, stop=1, piece_rows=1)
IDENTITY = ModelIdentity(settings="", sources={}, tensors="")


def batch_info(number):
    return BatchInfo(BatchRef(feed=f"feed:{number}", ranges=(ROW,)), 0, 1, {"next": number + 1}, 0, {})


@cache
def heartbeat(member, service):
    return Heartbeat(member=member, service=service, host="", pid=0, ready=True)


@dataclass
class Faults:
    """Probabilities, for each message or each tick."""

    drop: float = 0.0
    repeat: float = 0.0
    delay: float = 0.0
    trainer_death: float = 0.0
    takeover: float = 0.0
    shard_death: float = 0.0


@dataclass
class Trainer:
    newest: tuple = (0, 0)
    work: object = None
    answer: object = None
    group: object = None
    """In `allreduce` mode, the `Join` that it last obeyed."""
    seat: object = None
    position: Position = field(default_factory=Position)
    last_apply: object = None
    weights: object = None
    gradient: object = None
    folded: object = None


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


def pinned_run(mode, trainers, copies):
    is_counting = mode != "sync"
    optimizer = OptimizerConfig(name="sgd") if is_counting else OPTIMIZER
    tensors = (TENSORS[0].model_copy(update={"optimizer": {"lr": 1.0}}),) if is_counting else TENSORS
    train = TRAIN.model_dump(exclude_none=True) | {"mode": mode}
    sections = {
        "data": {"path": "a"},
        "model": {"recipe": "lm"},
        "replicas": {"trainer": trainers, "copies": copies},
    }
    job = Job.parse({"out": "run", "transport": "bus", "train": train, **sections})
    model = Described(
        identity=IDENTITY, tensors=tensors, tables=(), default_optimizer={}, frozen="", previews=False
    )
    return PinnedRun(job, optimizer, Pins(listings={}, model=model), tensors, "sgd")


class Simulation:
    def __init__(self, seed, faults, trainers, shards, mode="sync", copies=1):
        self.pinned, self.mode, self.is_counting = (
            pinned_run(mode, trainers, copies),
            mode_of(TRAIN.model_copy(update={"mode": mode})),
            mode != "sync",
        )
        self.rng, self.faults, self.shard_count = random.Random(seed), faults, shards
        self.now, self.generation, self.names = 0.0, 0, 0
        self.flight, self.leaders, self.lines, self.has_a_holder_lived = [], [], [], False
        self.membership = Membership()
        self.trainers = {self.name("trainer"): Trainer() for _ in range(trainers)}
        self.shards = dict(self.new_shard() for _ in range(shards * copies))
        self.files, self.checkpoints, self.reductions, self.loads = {}, {}, {}, {}
        self.seen = Counter()
        self.take_over()

    def run(self):
        while not (self.leaders[-1].steps and self.leaders[-1].steps.is_finished):
            self.now += 0.05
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

    def new_shard(self):
        name = self.name("shard")
        return name, Shard(Endpoint(member=name, address="", token=""))

    def misbehave(self):
        if self.rng.random() < self.faults.trainer_death:
            self.kill_one(self.trainers)
            self.trainers[self.name("trainer")] = Trainer()
        if self.rng.random() < self.faults.shard_death and self.may_lose_a_shard():
            self.kill_one(self.shards)
            self.shards.update([self.new_shard()])
        if self.rng.random() < self.faults.takeover:
            self.take_over()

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
        furthest = [
            each for each in self.trainers.values() if each.seat and each.position.step >= len(self.lines)
        ]
        self.has_a_holder_lived &= bool(furthest)
        if self.rng.random() < 0.5:
            self.membership.observe(Left(member=dead), self.now)

    def send(self, to, message):
        if self.rng.random() < self.faults.drop:
            self.seen["dropped"] += 1
            return
        while True:
            late = self.rng.expovariate(1.0) if self.rng.random() < self.faults.delay else 0
            self.flight.append((self.now + late, to, message))
            if self.rng.random() >= self.faults.repeat:
                return
            self.seen["repeated"] += 1

    def deliver(self):
        due = [each for each in self.flight if each[0] <= self.now]
        self.flight = [each for each in self.flight if each[0] > self.now]
        self.rng.shuffle(due)
        for _, to, message in due:
            if isinstance(message, Request):
                self.at_request(to, *message)
            elif to in self.shards:
                self.at_shard(self.shards[to], message)
            elif to in self.trainers:
                (self.at_trainer if isinstance(message, Deal) else self.at_rank)(to, message)
            for leader in (each for each in self.leaders if each.name == to):
                if isinstance(message, Reply):
                    leader.asks.pop(id(message.ask), None)
                    leader.recovery.hear(*message)
                elif leader.steps:
                    leader.steps.hear(message, self.now)

    def take_over(self, history=None):
        """The last coordinator runs on, as one that was frozen would, until the next takeover."""
        self.generation += 1
        restore, history = RestorePoint(), history or RecoveryHistory(self.shard_count)
        if step := max(self.checkpoints, default=0):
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
                self.send(ask.member or self.rng.choice(sorted(self.trainers)), Request(leader, ask))
        if leader.recovery.is_ready:
            self.train(leader if leader.steps else self.begin_training(leader))

    def begin_training(self, leader):
        if leader is not self.leaders[-1]:
            raise Regroup("a later generation has been claimed")
        recovery = leader.recovery
        plan, position = recovery.plan, recovery.position
        self.seen["rollbacks"] += recovery.has_loaded and bool(self.lines)
        if recovery.has_loaded:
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
                    self.send(*action)
                case RecordMetrics():
                    leader.lines.append(action.line | {"seconds": 0})
                case Commit():
                    leader.commits.append(action)
                case Validate():
                    for offered in (batch_info(1000), batch_info(1001), None):
                        leader.steps.validation.offer(offered)
        if leader.steps.is_halted or leader.steps.is_paused:
            raise Regroup("the job is changing its size")

    def at_request(self, name, leader, ask):
        order, shard, trainer, answer = ask.request, self.shards.get(name), self.trainers.get(name), None
        if shard and shard.admit(order.generation):
            if isinstance(order, Load) and self.loads.get(name) != order:
                self.loads[name] = order
                shard.load(order, self.table_for(order))
            self.seen["missed applies"] += isinstance(order, Apply)
            answer = shard.apply(order) if isinstance(order, Apply) else shard.state()
        elif trainer and isinstance(order, Initialize):
            answer = Initialized()
        elif trainer and isinstance(order, Muster) and order.generation >= trainer.newest[0]:
            if order.generation > trainer.newest[0]:
                trainer.newest, trainer.group, trainer.work, trainer.answer = (
                    (order.generation, 0),
                    None,
                    None,
                    None,
                )
            held = {"seat": trainer.seat, "position": trainer.position, "last_apply": trainer.last_apply}
            answer = Mustered(**held, has_gradient=bool(trainer.folded))
        elif trainer and isinstance(order, Join) and order.plan.generation == trainer.newest[0]:
            answer = Joined() if trainer.group is order or self.join(name, order) else None
        if answer:
            self.send(leader.name, Reply(ask, answer))

    def join(self, name, order):
        """Whether it has the state. A receiver loses its own first, and waits until the source has joined."""
        rank, source = self.trainers[name], self.trainers.get(order.plan.ranks[0])
        if order.stored:
            self.seen["checkpoints read"] += 1
            rank.weights = np.frombuffer(self.files[order.stored.files[0].name][0].data, np.float32).copy()
        elif name in order.receivers:
            rank.seat = None
            if not (source and source.group is order and source.position == order.position):
                return False
            self.seen["copies"] += order.position.step > 0
            rank.weights = source.weights
        elif not order.position.step:
            rank.weights = np.zeros(SIZE, np.float32)
        elif rank.position.step < order.position.step:
            self.seen["missed applies"] += 1
            rank.weights = rank.weights - rank.gradient
        rank.group, rank.seat, rank.position, rank.last_apply = (
            order,
            order.seat,
            order.position,
            order.last_apply,
        )
        rank.folded = rank.gradient = None
        return True

    def table_for(self, order):
        part = cut(lay_out(order.tensors), order.seat.count)[order.seat.index]
        table = DenseTable(part, order.optimizer, allocate(part.size))
        if order.stored:
            table.restore(Snapshot(self.files[order.stored.files[order.seat.index].name]))
        return table

    def at_shard(self, shard, message):
        answers = []
        if isinstance(message, tuple):
            push, pushed, receipts = message
            receipts.append(shard.push(push, pushed))
            self.seen["declined"] += not isinstance(receipts[-1], Accepted)
            answers = [shard.folded()]
        elif not shard.admit(message.generation):
            return
        elif isinstance(message, AskFolded):
            answers = [shard.folded()]
        elif isinstance(message, Apply):
            answers = [shard.apply(message)]
        elif isinstance(message, Fill):
            if shard.backlog is not None:
                self.seen["backlogs repeated"] += any(isinstance(each, Apply) for each in shard.backlog)
                stored = {"position": message.position, "stored": message.stored, "awaits_fill": False}
                load = self.loads[shard.endpoint.member].model_copy(update=stored)
                shard.fill(load, self.table_for(load), SparseTables())
            answers = [
                Filled(shard=shard.endpoint.member, generation=message.generation, step=message.position.step)
            ]
        elif isinstance(message, Save):
            answers = self.save(shard.endpoint.member, shard.position, message, shard.table.state())
        for answer in filter(None, answers):
            self.send(f"coordinator-{shard.generation}", answer)

    def save(self, holder, position, order, state):
        name = f"{holder} {order.generation} {order.step}"
        if name not in self.files:
            assert position.step == order.step, "a step was applied before the snapshot"
            self.files[name] = [each._replace(data=memoryview(bytes(each.data))) for each in state]
        place = {"shard": holder, "generation": order.generation, "step": order.step}
        return [Snapped(**place), Saved(**place, file=ShardFile(name=name, extents=()))]

    def at_rank(self, name, order):
        rank = self.trainers[name]
        if not rank.group or order.generation != rank.group.plan.generation:
            return
        answers = [rank.folded]
        if isinstance(order, Save):
            is_first = name == rank.group.plan.ranks[0]
            answers = self.save(name, rank.position, order, [Saving(rank.weights if is_first else b"")])
        elif isinstance(order, Apply):
            if rank.folded and rank.folded.step == order.position.step:
                rank.weights, rank.position, rank.folded = rank.weights - rank.gradient, order.position, None
                rank.last_apply = order
            place = {"step": rank.position.step, "batches": rank.position.batches}
            answers = [Applied(shard=name, generation=order.generation, **place)]
        for answer in filter(None, answers):
            self.send(rank.group.coordinator, answer)

    def reduce(self, name, deal):
        """A rank's task. It waits for its peers' gradients, for ever if one of them is dead."""
        rank, task, generation = self.trainers[name], deal.task, deal.plan.generation
        while rank.position.step < task.step:
            yield
        gradient, figures = self.gradient(task, rank.weights)
        gradients = self.reductions.setdefault((generation, deal.serial), {})
        gradients[name] = gradient * (not task.spare)
        while len(gradients) < len(deal.plan.ranks):
            yield
        if task.kind == "train":
            rank.gradient, squares = sum(gradients.values()) / 3, Array.from_numpy(np.ones(1))
            rank.folded = Folded(shard=name, generation=generation, step=task.step + 1, squares=squares)
            self.send(deal.coordinator, rank.folded)
        rank.answer = Done(trainer=name, generation=generation, serial=deal.serial, figures=figures)
        self.send(deal.coordinator, rank.answer)

    def at_trainer(self, name, deal):
        trainer, place = self.trainers[name], (deal.plan.generation, deal.serial)
        work = self.reduce if deal.plan.ranks else self.compute
        if place > trainer.newest:
            trainer.newest, trainer.answer, trainer.work = place, None, work(name, deal)
        elif place == trainer.newest and trainer.answer:
            self.send(deal.coordinator, trainer.answer)

    def compute(self, name, deal):
        task, names, weights, versions = deal.task, [each.member for each in deal.plan.shards], [], []
        place = {"trainer": name, "generation": deal.plan.generation, "serial": deal.serial}
        for shard in names:
            if shard in self.shards:
                weights.append(np.frombuffer(self.shards[shard].table.memory, np.float32).copy())
                versions.append(self.shards[shard].position.batches)
            yield
        answer = Dropped(**place, reason="")
        if len(weights) == len(names):
            gradient, figures = self.gradient(task, np.resize(np.concatenate(weights), SIZE))
            push = Push(generation=place["generation"], step=task.step, weight=figures[0].weight)
            fields = {"index": task.index, "count": task.count}
            if self.pinned.train.mode == "async":
                versions.append(max(min(versions) - self.rng.randrange(3), 0))  # As if it had pulled ahead.
                fields = {"index": deal.serial, "version": min(versions)}
            if task.kind != "train" or (
                yield from self.push(deal.plan, push.model_copy(update=fields), gradient)
            ):
                answer = Done(**place, figures=figures, version=min(versions))
        self.trainers[name].answer = answer
        self.send(deal.coordinator, answer)

    def gradient(self, task, weights):
        numbers = [int(batch.feed.removeprefix("feed:")) for batch in task.batches]
        assert task.kind == "validate" or numbers == [
            task.number + at * task.stride for at in range(len(numbers))
        ]
        if self.is_counting:
            gradient = np.isin(np.arange(SIZE) % 100, numbers).astype(np.float32)
            return gradient, [Figures(weight=1, values={"loss": number}) for number in numbers]
        gradient = np.cos(np.arange(SIZE, dtype=np.float32) * (numbers[0] + 1) + weights[::-1])
        return gradient, [Figures(weight=1 + numbers[0] % 4, values={"loss": float(gradient.sum())})]

    def push(self, plan, push, gradient):
        is_pushed = True
        parts = cut(lay_out(TENSORS), len(plan.shards))
        for index, endpoint in [
            *enumerate(plan.shards),
            *((each.index, each.endpoint) for each in plan.copies),
        ]:
            shard, part = endpoint.member, parts[index]
            receipts = []
            self.send(shard, (push, gradient.data.cast("B")[part.offset :][: part.size], receipts))
            for _ in range(20):
                if not receipts:
                    yield
            is_pushed &= receipts[:1] == [Accepted()]
        return is_pushed


class Saving(NamedTuple):
    data: object


class Snapshot:
    def __init__(self, values):
        self.values = values

    def read(self, *_):
        return self.values
