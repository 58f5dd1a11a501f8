"""Trainers, and the ranks of `allreduce` mode.

In `sync` mode a gradient depends on the weights at the moment when each shard is read, so any step that took
in a stale, torn or repeated push ends with other weights. In the other modes a batch's gradient is 1 at the
batch's own number, so the weights count how often each was applied.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.tables.dense.layout import cut, lay_out
from paceline.wire.array import Array
from paceline.wire.messages.group import Join, Joined, Muster, Mustered
from paceline.wire.messages.parameters import Accepted, Push
from paceline.wire.messages.shards import (
    Applied,
    Apply,
    Folded,
    Position,
    Save,
)
from paceline.wire.messages.training import Deal, Done, Dropped, Figures, Initialize, Initialized
from tests.protocol.simulated_job import SIZE, TENSORS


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


class Trainers(dict):
    """By name."""

    def __init__(self, network, files, shards, mode):
        self.network, self.files, self.shards, self.mode, self.reductions = network, files, shards, mode, {}

    def start(self, name):
        self[name] = Trainer()

    def on_message(self, name, message):
        (self.at_trainer if isinstance(message, Deal) else self.at_rank)(name, message)

    def answer(self, name, order):
        trainer = self[name]
        if isinstance(order, Initialize):
            return Initialized()
        if isinstance(order, Muster) and order.generation >= trainer.newest[0]:
            if order.generation > trainer.newest[0]:
                trainer.newest = (order.generation, 0)
                trainer.group = trainer.work = trainer.answer = None
            held = {"seat": trainer.seat, "position": trainer.position, "last_apply": trainer.last_apply}
            return Mustered(**held, has_gradient=bool(trainer.folded))
        is_current = isinstance(order, Join) and order.plan.generation == trainer.newest[0]
        return Joined() if is_current and (trainer.group is order or self.join(name, order)) else None

    def join(self, name, order):
        """Whether it has the state. A receiver loses its own first, and waits until the source has joined."""
        rank, source = self[name], self.get(order.plan.ranks[0])
        if order.stored:
            self.network.seen["checkpoints read"] += 1
            rank.weights = np.frombuffer(self.files[order.stored.files[0].name][0].data, np.float32).copy()
        elif name in order.receivers:
            rank.seat = None
            if not (source and source.group is order and source.position == order.position):
                return False
            self.network.seen["copies"] += order.position.step > 0
            rank.weights = source.weights
        elif not order.position.step:
            rank.weights = np.zeros(SIZE, np.float32)
        elif rank.position.step < order.position.step:
            self.network.seen["missed applies"] += 1
            rank.weights = rank.weights - rank.gradient
        rank.group, rank.seat, rank.position, rank.last_apply = (
            order,
            order.seat,
            order.position,
            order.last_apply,
        )
        rank.folded = rank.gradient = None
        return True

    def at_rank(self, name, order):
        rank = self[name]
        if not rank.group or order.generation != rank.group.plan.generation:
            return
        answers = [rank.folded]
        if isinstance(order, Save):
            answers = self.files.save(name, rank.position, order, [Saving(self.to_save(name))])
        elif isinstance(order, Apply):
            if rank.folded and rank.folded.step == order.position.step:
                rank.weights, rank.position, rank.folded = rank.weights - rank.gradient, order.position, None
                rank.last_apply = order
            place = {"step": rank.position.step, "batches": rank.position.batches}
            answers = [Applied(shard=name, generation=order.generation, **place)]
        for answer in filter(None, answers):
            self.network.send(rank.group.coordinator, answer)

    def to_save(self, name):
        return self[name].weights if name == self[name].group.plan.ranks[0] else b""

    def own_part(self, name, whole):
        return whole

    def reduce(self, name, deal):
        """A rank's task. It waits for its peers' gradients, for ever if one of them is dead."""
        rank, task, generation = self[name], deal.task, deal.plan.generation
        while rank.position.step < task.step:
            yield
        gradient, figures = self.gradient(task, rank.weights)
        gradients = self.reductions.setdefault((generation, deal.serial), {})
        gradients[name] = gradient * (not task.spare)
        while len(gradients) < len(deal.plan.ranks):
            yield
        if task.kind == "train":
            rank.gradient = self.own_part(name, sum(gradients.values()) / 3)
            squares = Array.from_numpy(np.ones(1))
            rank.folded = Folded(shard=name, generation=generation, step=task.step + 1, squares=squares)
            self.network.send(deal.coordinator, rank.folded)
        rank.answer = Done(trainer=name, generation=generation, serial=deal.serial, figures=figures)
        self.network.send(deal.coordinator, rank.answer)

    def at_trainer(self, name, deal):
        trainer, place = self[name], (deal.plan.generation, deal.serial)
        work = self.reduce if deal.plan.ranks else self.compute
        if place > trainer.newest:
            trainer.newest, trainer.answer, trainer.work = place, None, work(name, deal)
        elif place == trainer.newest and trainer.answer:
            self.network.send(deal.coordinator, trainer.answer)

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
            if self.mode == "async":
                versions.append(
                    max(min(versions) - self.network.rng.randrange(3), 0)
                )  # As if it had pulled ahead.
                fields = {"index": deal.serial, "version": min(versions)}
            if task.kind != "train" or (
                yield from self.push(deal.plan, push.model_copy(update=fields), gradient)
            ):
                answer = Done(**place, figures=figures, version=min(versions))
        self[name].answer = answer
        self.network.send(deal.coordinator, answer)

    def gradient(self, task, weights):
        numbers = [int(batch.feed.removeprefix("feed:")) for batch in task.batches]
        assert task.kind == "validate" or numbers == [
            task.number + at * task.stride for at in range(len(numbers))
        ]
        if self.mode != "sync":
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
            self.network.send(shard, (push, gradient.data.cast("B")[part.offset :][: part.size], receipts))
            for _ in range(20):
                if not receipts:
                    yield
            is_pushed &= receipts[:1] == [Accepted()]
        return is_pushed


class ShardedRanks(Trainers):
    """Under FSDP a rank holds one slice of the weights, and takes nothing from one group into the next."""

    def answer(self, name, order):
        answer = super().answer(name, order)
        return Mustered() if isinstance(answer, Mustered) else answer

    def join(self, name, order):
        rank, whole = self[name], np.zeros(SIZE, np.float32)
        if order.stored:
            files = order.stored.files
            whole = np.frombuffer(b"".join(self.files[file.name][0].data for file in files), np.float32)
            self.network.seen["sliced anew"] += order.position.step > 0 and len(files) != len(
                order.plan.ranks
            )
        rank.group, rank.position, rank.folded = order, order.position, None
        rank.weights = self.own_part(name, whole)
        return True

    def to_save(self, name):
        return self[name].weights

    def own_part(self, name, whole):
        ranks = self[name].group.plan.ranks
        return np.array_split(whole, len(ranks))[ranks.index(name)]


class Saving(NamedTuple):
    data: object
