"""What a trainer asks of its shards in each mode. It is joined to a real shard's server, in one process."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from paceline.config.job import TrainerJob
from paceline.config.optimizer import OptimizerConfig
from paceline.config.train import TrainConfig
from paceline.data.feed.fetch import Fetcher
from paceline.tables.sparse.update_rule import Rules
from paceline.transport.links import BusLink
from paceline.transport.rpc_server import RpcServer
from paceline.wire.messages.parameters import Pull, PullChanges, PullRows, Upload
from paceline.wire.messages.shards import Apply, Endpoint, Load, Position
from paceline.wire.messages.training import Deal, Initialize, JobPlan, Task
from paceline_params.job.shard_thread import ShardThread
from paceline_params.job.trainer_requests import TrainerRequests
from paceline_trainer import shard_client as shards
from paceline_trainer.modes.selection import TrainerSelector
from paceline_trainer.recipe_thread import RecipeThread
from tests.protocol.simulated_job import batch_info

RECIPE = """
import torch, paceline

class Adapter(paceline.Recipe):
    def build(self):
        model = torch.nn.Module()
        model.base = torch.nn.Parameter(torch.rand(5000), requires_grad=False)
        model.adapter = torch.nn.Parameter(torch.zeros(64))
        model.rows = paceline.Embedding(self.tables, "rows")
        return model

    def loss(self, model, batch):
        return (model.adapter * model.base[:64]).sum() + model.rows(batch["keys"]).sum()
"""
ADAPTER_BYTES = 4 * 64


@pytest.fixture
def join(tmp_path, monkeypatch):
    (tmp_path / "adapter.py").write_text(RECIPE)
    tables = {"rows": {"dim": 1, "optimizer": "sgd", "lr": 1.0, "init": "zeros"}}
    job = TrainerJob.parse(
        {"data": {"path": "x"}, "model": {"recipe": f"{tmp_path}/adapter.py:Adapter"}, "tables": tables}
    )

    async def fetch_parts(fetcher, refs, size):
        """Batch n has the keys n and n + 1."""
        return [[{"keys": np.arange(2) + int(ref.feed.removeprefix("feed:"))}] for ref in refs]

    async def join(has_frozen=True, **train):
        worker, heard = ShardThread(Endpoint(member="shard", address="", token=""), Rules()), []
        requests = TrainerRequests(worker, lambda report: asyncio.sleep(0))
        server = RpcServer(SimpleNamespace(bus=None), None, requests)

        async def request(shard, message, *_, **__):
            answer = await server.answer_on_bus(message)
            heard.append((message, answer))
            return answer

        async def open_link(*_):
            return BusLink(SimpleNamespace(request=request), "shard")

        monkeypatch.setattr(shards, "open_link", open_link)
        monkeypatch.setattr(Fetcher, "fetch_parts", fetch_parts)
        modes = TrainerSelector(SimpleNamespace(bus=None, secret=None), job, await RecipeThread.build(job))
        model, optimizer = modes.description, OptimizerConfig(name="sgd", lr=1.0)
        plan = JobPlan(
            generation=0,
            model=model.identity,
            train=TrainConfig(steps=99, device="cpu", **train),
            optimizer=optimizer,
            transport="bus",
            shards=(worker.shard.endpoint,),
            frozen=model.frozen if has_frozen else "another",
        )
        held = {"tensors": optimizer.configure(model.tensors), "tables": model.tables}
        worker.load(Load(generation=0, optimizer="sgd", mode=plan.train.mode, **held))
        await modes.initialize(Initialize(plan=plan))
        trainer = await modes.trainer(plan)

        async def take(step, *numbers):
            """Compute these batches, apply them, and return the requests that it took."""
            heard.clear()
            refs = tuple(batch_info(number).ref for number in numbers)
            task = Task(kind="train", step=step, index=0, count=1, batches=refs)
            await trainer.compute(Deal(plan=plan, coordinator="", serial=step, task=task))
            after = Position(step=step + len(numbers), batches=step + len(numbers))
            staged = (0, step) if plan.train.mode == "async" else None
            assert worker.shard.apply(Apply(generation=0, position=after, staged=staged))
            return list(heard)

        return SimpleNamespace(take=take, heard=heard, shard=worker.shard, trainer=trainer)

    return join


def pulled_bytes(heard):
    return sum(request.stop - request.start for request, _ in heard if isinstance(request, Pull))


def uploaded_bytes(heard):
    return sum(len(request.data) for request, _ in heard if isinstance(request, Upload))


@pytest.mark.parametrize(("has_frozen", "first_pull"), [(True, 0), (False, 20_000)])
async def test_frozen_parameters_are_pulled_once_at_most_and_never_pushed(join, has_frozen, first_pull):
    job = await join(has_frozen)
    steps = [await job.take(step, step) for step in range(3)]
    assert [pulled_bytes(heard) - ADAPTER_BYTES for heard in steps] == [first_pull, 0, 0]
    assert [uploaded_bytes(heard) for heard in steps] == [ADAPTER_BYTES] * 3
    weights = np.frombuffer(job.shard.table.memory, np.float32)
    assert weights[:64] == pytest.approx(-3 * weights[64:128])


async def test_async_pulls_for_the_next_batch_during_this_one(join, monkeypatch):
    job, pulled = await join(mode="async"), threading.Event()
    learn, pull = job.trainer._replica.learn, job.trainer._pull_newest

    async def pull_and_tell(shards):
        version = await pull(shards)
        if pulled_bytes(job.heard) == 2 * ADAPTER_BYTES:
            pulled.set()
        return version

    def learn_after_the_pull(*arguments):
        assert pulled.wait(60)
        return learn(*arguments)

    monkeypatch.setattr(job.trainer, "_pull_newest", pull_and_tell)
    monkeypatch.setattr(job.trainer._replica, "learn", learn_after_the_pull)
    await job.take(0, 0)
    push = next(request for request, _ in await job.take(1, 1) if hasattr(request, "unused"))
    assert push.version == 0


async def test_geo_gets_only_changed_rows_back_and_sends_sixteen_bits(join):
    job = await join(mode="geo", delta_dtype="float16")
    await job.take(0, 10, 11)
    await job.take(2, 20, 20)
    heard = await job.take(4, 11, 12)
    (changed,) = (answer.keys for request, answer in heard if isinstance(request, PullChanges))
    (pulled,) = (request.keys for request, _ in heard if isinstance(request, PullRows))
    assert (changed.to_numpy().tolist(), pulled.to_numpy().tolist()) == ([20, 21], [13])
    assert uploaded_bytes(heard) == ADAPTER_BYTES / 2
    rows = job.shard.sparse.by_name["rows"].pull(np.uint64([10, 11, 12, 13, 20, 21]), "zeros")
    assert rows.flatten().tolist() == [-1, -3, -3, -1, -2, -2]
