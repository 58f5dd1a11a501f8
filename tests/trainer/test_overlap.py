"""A `sync` trainer's transfers beside its model. It is joined to real shards' servers by sockets."""

import asyncio
import random
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from paceline.base.tasks import cancel
from paceline.config.job import TrainerJob
from paceline.config.optimizer import OptimizerConfig
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig
from paceline.data.feed.fetch import Fetcher
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.sparse.update_rule import Rules
from paceline.transport.direct_connection import DirectConnection
from paceline.transport.links import DirectLink
from paceline.transport.rpc_server import RpcServer
from paceline.wire.messages.shards import Apply, Endpoint, Load, Position, ShardSlot
from paceline.wire.messages.training import Deal, Initialize, JobPlan, Task
from paceline_params.job.shard_thread import ShardThread
from paceline_params.job.trainer_requests import TrainerRequests
from paceline_trainer import shard_client
from paceline_trainer.modes.selection import TrainerSelector
from paceline_trainer.modes.synchronous import SyncTrainer
from paceline_trainer.overlap import buckets
from paceline_trainer.recipe_thread import RecipeThread
from tests.protocol.simulated_job import batch_info

LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
LM = {"recipe": "lm", "config": LLAMA | {"num_hidden_layers": 3}}
OWN_RECIPE = """
import torch, paceline
from torch.utils.checkpoint import checkpoint

class Own(paceline.Recipe):
    # It keeps a parameter, leaves one unused, and gives another two gradients in one backward pass.

    def build(self):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(96, 96) for name in ("unused", "twice", "last")})
        self.kept = model.last.weight
        return model

    def loss(self, model, batch):
        hidden = torch.rand(4, 96, requires_grad=True) @ self.kept
        for _ in range(2):
            hidden = checkpoint(model.twice, hidden, use_reentrant=True)
        return hidden.square().mean()
"""


@pytest.fixture
async def start(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN_RECIPE)
    serving, trainers = [], []

    async def fetch_parts(fetcher, refs, size):
        ids = np.random.default_rng(0).integers(256, size=(2, 8))
        return [[{"input_ids": ids, "labels": ids, "position_ids": np.tile(np.arange(8), (2, 1))}]]

    async def start(model, shards=1, bucket_bytes=4096):
        threads = [ShardThread(Endpoint(member=str(n), address="", token=""), Rules()) for n in range(shards)]

        async def open_link(bus, endpoint, *_):
            requests = TrainerRequests(threads[int(endpoint.member)], lambda report: asyncio.sleep(0))
            with socket.create_server(("127.0.0.1", 0)) as listening:
                near, (far, _) = socket.create_connection(listening.getsockname()), listening.accept()
            server, accepted = RpcServer(SimpleNamespace(bus=None), None, requests), DirectConnection(far)
            serving.append(task := asyncio.create_task(server._serve_connection(accepted)))
            task.add_done_callback(lambda _: accepted.close())
            return DirectLink(DirectConnection(near))

        monkeypatch.setattr(shard_client, "open_link", open_link)
        monkeypatch.setattr(Fetcher, "fetch_parts", fetch_parts)
        for module in (shard_client, buckets):
            monkeypatch.setattr(module, "LEAST_BYTES", bucket_bytes)
        model = model or {"recipe": f"{tmp_path}/own.py:Own"}
        job = TrainerJob.parse({"data": {"kind": "text", "path": "x"}, "model": model})
        modes = TrainerSelector(SimpleNamespace(bus=None, secret=None), job, await RecipeThread.build(job))
        optimizer = OptimizerConfig(name="sgd", lr=0.5)
        plan = JobPlan(
            generation=0,
            model=modes.description.identity,
            train=TrainConfig(steps=99, device="cpu", mode="sync"),
            optimizer=optimizer,
            transport="tcp",
            shards=tuple(each.shard.endpoint for each in threads),
            frozen="another",
        )
        for index, thread in enumerate(threads):
            tensors, slot = (
                optimizer.configure(modes.description.tensors),
                ShardSlot(index=index, count=shards),
            )
            thread.load(Load(generation=0, optimizer="sgd", tensors=tensors, seat=slot))
        await modes.initialize(Initialize(plan=plan))
        trainers.append(trainer := await modes.trainer(plan))

        async def take(step):
            """Returns the weights after it."""
            for index in range(2):
                task = Task(kind="train", step=step, index=index, count=2, batches=(batch_info(0).ref,))
                await trainer.compute(Deal(plan=plan, coordinator="", serial=step, task=task))
            apply = Apply(generation=0, position=Position(step=step + 1, batches=2 * step + 2))
            assert all(each.shard.apply(apply) for each in threads)
            return b"".join(bytes(each.shard.table.memory) for each in threads)

        return SimpleNamespace(take=take, trainer=trainer, shards=[each.shard for each in threads])

    yield start
    for trainer in trainers:
        trainer.close()
    await cancel(*serving)


@pytest.mark.parametrize(
    ("model", "shards", "views"),
    [(LM, 1, True), (LM, 3, False), (LM | {"lora": {"r": 32}}, 2, False), (None, 2, True)],
    ids=["lm", "as on a GPU", "lora", "own recipe"],
)
async def test_buckets_change_no_bit(start, monkeypatch, model, shards, views):
    monkeypatch.setattr(SyncTrainer, "can_view", views)
    weights = {}
    for bucket_bytes in (4096, 1 << 30):
        job = await start(model, shards, bucket_bytes)
        weights[bucket_bytes] = [await job.take(step) for step in range(3)]
        assert (len(job.trainer._shards.buckets) > shards) == (bucket_bytes == 4096)
    assert weights[4096] == weights[1 << 30]
    assert len(set(weights[4096])) == 3


async def test_the_model_runs_while_weights_arrive_and_gradients_leave(start, monkeypatch):
    job, has_run, has_uploaded = await start(LM), threading.Event(), threading.Event()
    await job.take(0)
    pull, upload = shard_client.ShardClient._pull, shard_client.ShardClient.upload

    async def pull_the_last_late(shards, link, part, step, start, stop):
        if start == shards.buckets[-1].start:
            assert await asyncio.to_thread(has_run.wait, 60)
        await pull(shards, link, part, step, start, stop)

    async def upload_and_tell(shards, step, bucket):
        await upload(shards, step, bucket)
        has_uploaded.set()

    def after_first_layer(module, inputs, output):
        has_run.set()
        output.register_hook(lambda _: waits.append(has_uploaded.wait(60)))

    waits = []
    monkeypatch.setattr(shard_client.ShardClient, "_pull", pull_the_last_late)
    monkeypatch.setattr(shard_client.ShardClient, "upload", upload_and_tell)
    job.trainer._replica.model.model.layers[0].register_forward_hook(after_first_layer)
    await job.take(1)
    assert waits == [True, True]


async def test_a_pull_that_breaks_off_ends_its_batch_and_spoils_no_other(start, monkeypatch):
    expected = await start(LM)
    await expected.take(0)
    weights, job = await expected.take(1), await start(LM)
    await job.take(0)
    pull = shard_client.ShardClient._pull

    async def pull_the_last_of_another_step(shards, link, part, step, start, stop):
        await pull(shards, link, part, step + (start == shards.buckets[-1].start), start, stop)

    with monkeypatch.context() as patch:
        patch.setattr(shard_client.ShardClient, "_pull", pull_the_last_of_another_step)
        with pytest.raises(ConnectionRefusedError, match="is at step 1"):
            await job.take(1)
    assert await job.take(1) == weights


@pytest.mark.parametrize("seed", range(20))
def test_buckets_cover_each_byte_once_and_name_their_tensors(monkeypatch, seed):
    monkeypatch.setattr(buckets, "LEAST_BYTES", 10_000)
    rng = random.Random(seed)
    roles = rng.choices(["trained", "buffer", "frozen"], [6, 1, 1], k=rng.randint(1, 30))
    tensors = tuple(
        TensorSpec(name=str(n), dtype="float32", shape=(rng.randint(1, 9000),), role=role)
        for n, role in enumerate(roles)
    )
    for part in cut(lay_out(tensors), rng.randint(1, 4)):
        found = sorted(buckets.buckets_of(0, part))
        assert [0, *(each.stop for each in found)] == [*(each.start for each in found), part.size]
        for piece in part.pieces:
            (bucket,) = (each for each in found if piece.tensor.name in each.names)
            assert bucket.start <= piece.offset < piece.end <= bucket.stop
