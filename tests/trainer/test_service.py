"""The trainer service alone with Redis. The test plays its coordinator and its shard."""

import asyncio

import numpy as np

from paceline.config.train import TrainConfig
from paceline.wire.messages.model import Describe, Described
from paceline.wire.messages.parameters import Accepted, Write
from paceline.wire.messages.shards import Endpoint
from paceline.wire.messages.training import Initialize, Initialized, JobPlan

RECIPE = """
import torch, paceline

class Line(paceline.Recipe):
    def build(self):
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.constant_(model.weight, self.options["start"])
        return model

    def loss(self, model, batch):
        return model(batch["input_ids"][:, :2].float()).mean()
"""


async def test_it_describes_its_model_and_writes_its_first_values(tmp_path, bus, start_service):
    (tmp_path / "line.py").write_text(RECIPE)
    (tmp_path / "job.toml").write_text(
        'data.path = "elsewhere.txt"\nmodel = { recipe = "line.py:Line", start = 3 }'
    )
    start_service("trainer", tmp_path / "job.toml", "--member", "trainer")

    described = await bus.request("trainer", Describe(), Described)
    assert [(tensor.name, tensor.shape, tensor.role) for tensor in described.tensors] == [
        ("weight", (1, 2), "trained")
    ]

    shards = (Endpoint(member="shard", address="", token=""),)
    plan = JobPlan(
        generation=1, model=described.identity, train=TrainConfig(steps=1), transport="bus", shards=shards
    )
    initialized = asyncio.create_task(bus.request("trainer", Initialize(plan=plan), Initialized))
    delivery = await anext(bus.consume("shard"))
    assert delivery.message == Write(generation=1, offset=0, data=np.float32([3, 3]).tobytes())
    await bus.reply(delivery, Accepted())
    assert await initialized == Initialized()
