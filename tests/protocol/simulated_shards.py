"""The params service around real `Shard`s, with checkpoint files in memory."""

from paceline.channel.memory import allocate
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.dense.table import DenseTable
from paceline.wire.messages.model import ShardFile
from paceline.wire.messages.parameters import Accepted
from paceline.wire.messages.shards import (
    Apply,
    AskFolded,
    Endpoint,
    Fill,
    Filled,
    Load,
    Save,
    Saved,
    Snapped,
)
from paceline_params.job.shard import Shard
from paceline_params.job.sparse import SparseTables


class Files(dict):
    def save(self, holder, position, order, state):
        name = f"{holder} {order.generation} {order.step}"
        if name not in self:
            assert position.step == order.step, "a step was applied before the snapshot"
            self[name] = [each._replace(data=memoryview(bytes(each.data))) for each in state]
        place = {"shard": holder, "generation": order.generation, "step": order.step}
        return [Snapped(**place), Saved(**place, file=ShardFile(name=name, extents=()))]


class Shards(dict):
    """By name."""

    def __init__(self, network, files):
        self.network, self.files, self.loads = network, files, {}

    def start(self, name):
        self[name] = Shard(Endpoint(member=name, address="", token=""))

    def answer(self, name, order):
        if not (shard := self[name]).admit(order.generation):
            return None
        if isinstance(order, Load) and self.loads.get(name) != order:
            self.loads[name] = order
            shard.load(order, self.table_for(order))
        self.network.seen["missed applies"] += isinstance(order, Apply)
        return shard.apply(order) if isinstance(order, Apply) else shard.state()

    def table_for(self, order):
        part = cut(lay_out(order.tensors), order.seat.count)[order.seat.index]
        table = DenseTable(part, order.optimizer, allocate(part.size))
        if order.stored:
            table.restore(Snapshot(self.files[order.stored.files[order.seat.index].name]))
        return table

    def on_message(self, name, message):
        shard, answers = self[name], []
        if isinstance(message, tuple):
            push, pushed, receipts = message
            receipts.append(shard.push(push, pushed))
            self.network.seen["declined"] += not isinstance(receipts[-1], Accepted)
            answers = [shard.folded()]
        elif not shard.admit(message.generation):
            return
        elif isinstance(message, AskFolded):
            answers = [shard.folded()]
        elif isinstance(message, Apply):
            answers = [shard.apply(message)]
        elif isinstance(message, Fill):
            if shard.backlog is not None:
                self.network.seen["backlogs repeated"] += any(
                    isinstance(each, Apply) for each in shard.backlog
                )
                stored = {"position": message.position, "stored": message.stored, "awaits_fill": False}
                load = self.loads[shard.endpoint.member].model_copy(update=stored)
                shard.fill(load, self.table_for(load), SparseTables())
            answers = [
                Filled(shard=shard.endpoint.member, generation=message.generation, step=message.position.step)
            ]
        elif isinstance(message, Save):
            answers = self.files.save(shard.endpoint.member, shard.position, message, shard.table.state())
        for answer in filter(None, answers):
            self.network.send(f"coordinator-{shard.generation}", answer)


class Snapshot:
    def __init__(self, values):
        self.values = values

    def read(self, *_):
        return self.values
