"""The coordinator's and the shards' real state machines, joined in memory by a network that does its worst.

Trainers are simulated. A gradient depends on the weights at the moment when each shard is read, so any
step that took in a stale, torn or repeated push ends with other weights. In the modes that promise less, a
batch's gradient is 1 at the batch's own number, so that the weights count how often each batch was applied.
"""

import random
from dataclasses import dataclass, field

import numpy as np

from paceline.bus.membership import Membership
from paceline.channel.memory import allocate
from paceline.config.optimizer import OptimizerConfig
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig
from paceline.data.feed.batch_info import BatchInfo
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.dense.table import DenseTable
from paceline.wire.message import Outgoing
from paceline.wire.messages.data import BatchRef, RowRange
from paceline.wire.messages.members import Heartbeat, Left
from paceline.wire.messages.model import ModelIdentity, ShardFile
from paceline.wire.messages.parameters import Accepted, Push
from paceline.wire.messages.shards import (
    Apply,
    AskFolded,
    Endpoint,
    Load,
    Position,
    Save,
    Saved,
    ShardSlot,
    Snapped,
)
from paceline.wire.messages.training import Done, Dropped, Figures, JobPlan
from paceline_coordinator.protocol.actions import Commit, RecordMetrics, Validate
from paceline_coordinator.protocol.checkpoint_schedule import CheckpointSchedule
from paceline_coordinator.protocol.dealer import Dealer
from paceline_coordinator.protocol.recovery import furthest, missed_applies, survivors
from paceline_coordinator.protocol.steps import Steps
from paceline_params.job.shard import Shard

SIZE = 9000
TENSORS = (TensorSpec(name="w", dtype="float32", shape=(SIZE,), optimizer={"lr": 0.1, "momentum": 0.9}),)
TRAIN = TrainConfig(
    steps=8, batches_per_step=3, checkpoint_every=3, validate_every=4, max_staleness=3, local_steps=3
)
OPTIMIZER = OptimizerConfig(name="sgd", clip_norm=20.0, warmup_steps=3)
ROW = RowRange(chunk=0, start=0, stop=1, piece_rows=1)
IDENTITY = ModelIdentity(settings="", sources={}, tensors="")


def ticket(number):
    return BatchInfo(BatchRef(feed=f"feed:{number}", ranges=(ROW,)), 0, 1, {"next": number + 1}, 0, {})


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


@dataclass
class Leader:
    name: str
    steps: Steps
    saves: CheckpointSchedule
    shards: list
    next_batch: int
    lines: list
    commits: list = field(default_factory=list)


class Simulation:
    def __init__(self, seed, faults, trainers, shards, mode="sync"):
        self.train, self.is_counting = TRAIN.model_copy(update={"mode": mode}), mode != "sync"
        self.optimizer = OptimizerConfig(name="sgd") if self.is_counting else OPTIMIZER
        self.tensors = (
            (TENSORS[0].model_copy(update={"optimizer": {"lr": 1.0}}),) if self.is_counting else TENSORS
        )
        self.rng, self.faults, self.shard_count = random.Random(seed), faults, shards
        self.now, self.generation, self.names = 0.0, 0, 0
        self.flight, self.leaders, self.lines = [], [], []
        self.membership = Membership()
        self.trainers = {self.name("trainer"): Trainer() for _ in range(trainers)}
        self.shards = dict(self.new_shard() for _ in range(shards))
        self.files, self.checkpoints = {}, {}
        self.seen = dict.fromkeys(["dropped", "repeated", "missed applies", "rollbacks", "declined"], 0)
        self.take_over()

    def run(self):
        while not self.leaders[-1].steps.is_finished:
            self.now += 0.05
            assert self.now < 3000, "the job hangs"
            self.misbehave()
            for member in self.trainers:
                self.membership.observe(
                    Heartbeat(member=member, service="trainer", host="", pid=0, ready=True), self.now
                )
            self.deliver()
            for trainer in self.trainers.values():
                if trainer.work and self.rng.random() > self.faults.delay:
                    next(trainer.work, None)
            for leader in self.leaders:
                self.drive(leader)
        return b"".join(bytes(self.shards[name].table.memory) for name in self.leaders[-1].shards)

    def name(self, kind):
        self.names += 1
        return f"{kind}-{self.names}"

    def new_shard(self):
        name = self.name("shard")
        return name, Shard(Endpoint(member=name, address="", token=""))

    def misbehave(self):
        if self.rng.random() < self.faults.trainer_death:
            dead = self.rng.choice(sorted(self.trainers))
            del self.trainers[dead]
            if self.rng.random() < 0.5:
                self.membership.observe(Left(member=dead), self.now)
            self.trainers[self.name("trainer")] = Trainer()
        if self.rng.random() < self.faults.shard_death:
            del self.shards[self.rng.choice(sorted(self.shards))]
            self.shards.update([self.new_shard()])
            self.take_over()
        elif self.rng.random() < self.faults.takeover:
            self.take_over()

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
            if to in self.shards:
                self.at_shard(self.shards[to], message)
            elif to in self.trainers:
                self.at_trainer(to, message)
            for leader in self.leaders:
                if leader.name == to:
                    leader.steps.hear(message, self.now)

    def take_over(self):
        """The last coordinator runs on, as one that was frozen would, until the next takeover."""
        self.generation += 1
        for shard in self.shards.values():
            shard.admit(self.generation)
        committed = max(self.checkpoints, default=0)
        if states := survivors([shard.state() for shard in self.shards.values()], "", "", committed):
            for name, order in missed_applies(states, self.generation):
                assert self.shards[name].apply(order)
                self.seen["missed applies"] += 1
            position, names = furthest(states).position, [state.shard for state in states]
        else:
            position, names = self.roll_back(), sorted(self.shards)
        endpoints = tuple(self.shards[name].endpoint for name in names)
        settings = {"train": self.train, "optimizer": self.optimizer, "transport": "bus"}
        plan = JobPlan(generation=self.generation, model=IDENTITY, shards=endpoints, **settings)
        name, self.lines = f"coordinator-{self.generation}", self.lines[: position.step]
        order = Save(generation=self.generation, step=0, folder="")
        saves = CheckpointSchedule(
            names, lambda step: order.model_copy(update={"step": step}), 3, committed, self.now
        )
        start = {"position": position, "recorded": len(self.lines), "now": self.now}
        steps = Steps(plan, Dealer(plan, name), saves, splits=["validation"], previews=False, **start)
        next_batch = (position.cursor or {"next": 0})["next"]
        self.leaders = [*self.leaders[-1:], Leader(name, steps, saves, names, next_batch, self.lines)]

    def roll_back(self):
        self.seen["rollbacks"] += self.generation > 1
        position, files = self.checkpoints[max(self.checkpoints)] if self.checkpoints else (Position(), None)
        for index, name in enumerate(sorted(self.shards)):
            part = cut(lay_out(self.tensors), self.shard_count)[index]
            table = DenseTable(part, "sgd", allocate(part.size))
            if files:
                table.restore(Snapshot(self.files[files[index].name]))
            seat = ShardSlot(loaded_in=self.generation, index=index, count=self.shard_count)
            model = {"tensors": self.tensors, "optimizer": "sgd", "mode": self.train.mode}
            load = Load(generation=self.generation, seat=seat, position=position, **model)
            self.shards[name].take_seat(load, table)
        return position

    def drive(self, leader):
        while leader.steps.course.wants_batch and self.rng.random() > self.faults.delay:
            leader.steps.course.offer(ticket(leader.next_batch))
            leader.next_batch += 1
        if leader.commits and self.rng.random() > self.faults.delay:
            commit = leader.commits.pop()
            if leader is self.leaders[-1]:
                self.checkpoints[commit.position.step] = (commit.position, commit.files)
            leader.saves.finish(None, self.now)
        for action in leader.steps.advance(self.membership, self.now):
            match action:
                case Outgoing():
                    self.send(*action)
                case RecordMetrics():
                    leader.lines.append(action.line | {"seconds": 0})
                case Commit():
                    leader.commits.append(action)
                case Validate():
                    for offered in (ticket(1000), ticket(1001), None):
                        leader.steps.review.offer(offered)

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
        elif isinstance(message, Save):
            name = f"{shard.endpoint.member} {message.generation} {message.step}"
            if name not in self.files:
                assert shard.position.step == message.step, "a step was applied before the snapshot"
                self.files[name] = [
                    each._replace(data=memoryview(bytes(each.data))) for each in shard.table.state()
                ]
            place = {"shard": shard.endpoint.member, "generation": message.generation, "step": message.step}
            answers = [Snapped(**place), Saved(**place, file=ShardFile(name=name, extents=()))]
        for answer in filter(None, answers):
            self.send(f"coordinator-{shard.generation}", answer)

    def at_trainer(self, name, deal):
        trainer, place = self.trainers[name], (deal.plan.generation, deal.serial)
        if place > trainer.newest:
            trainer.newest, trainer.answer, trainer.work = place, None, self.compute(name, deal)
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
            if self.train.mode == "async":
                versions.append(max(min(versions) - self.rng.randrange(3), 0))  # As if it had pulled ahead.
                fields = {"index": deal.serial, "version": min(versions)}
            if task.kind != "train" or (
                yield from self.push(names, push.model_copy(update=fields), gradient)
            ):
                answer = Done(**place, figures=figures, version=min(versions))
        self.trainers[name].answer = answer
        self.send(deal.coordinator, answer)

    def gradient(self, task, weights):
        numbers = [int(batch.feed.removeprefix("feed:")) for batch in task.batches]
        assert task.kind == "validate" or numbers == list(range(task.number, task.number + len(numbers)))
        if self.is_counting:
            gradient = np.isin(np.arange(SIZE) % 100, numbers).astype(np.float32)
            return gradient, [Figures(weight=1, values={"loss": number}) for number in numbers]
        gradient = np.cos(np.arange(SIZE, dtype=np.float32) * (numbers[0] + 1) + weights[::-1])
        return gradient, [Figures(weight=1 + numbers[0] % 4, values={"loss": float(gradient.sum())})]

    def push(self, names, push, gradient):
        is_pushed = True
        for shard, part in zip(names, cut(lay_out(TENSORS), len(names)), strict=True):
            receipts = []
            self.send(shard, (push, gradient.data.cast("B")[part.offset :][: part.size], receipts))
            for _ in range(20):
                if not receipts:
                    yield
            is_pushed &= receipts[:1] == [Accepted()]
        return is_pushed


class Snapshot:
    def __init__(self, values):
        self.values = values

    def read(self, *_):
        return self.values
