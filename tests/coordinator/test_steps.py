import numpy as np
import pytest

from paceline.bus.membership import Membership
from paceline.config.train import TrainConfig
from paceline.wire.array import Array
from paceline.wire.message import Outgoing
from paceline.wire.messages.shards import Endpoint, Folded, Position, Save
from paceline.wire.messages.training import Done, Figures, JobPlan
from paceline_coordinator.modes.allreduce import GroupDealer, WaveUpdates
from paceline_coordinator.protocol.checkpoint_schedule import CheckpointSchedule
from paceline_coordinator.protocol.steps import Steps
from tests.protocol.simulated_job import IDENTITY, batch_info


@pytest.mark.parametrize(
    ("settings", "shards", "orders"),
    [
        ({}, [], ["Apply", "Deal"]),
        ({"steps": 1}, [], ["Apply"]),
        ({"validate_every": 1}, [], ["Apply"]),
        ({"checkpoint_every": 1}, [], ["Apply"]),
        ({}, ["shard"], ["Apply"]),
    ],
)
def test_a_rank_gets_its_next_batch_with_the_update_unless_something_comes_between(settings, shards, orders):
    train = TrainConfig(audit=0, **{"mode": "allreduce", "steps": 500, "batches_per_step": 1} | settings)
    endpoints = tuple(Endpoint(member=name, address="", token="") for name in shards)
    plan = JobPlan(
        generation=1, model=IDENTITY, train=train, transport="bus", shards=endpoints, ranks=("rank",)
    )
    saves = CheckpointSchedule(
        plan.holders, lambda step: Save(generation=1, step=step, folder=""), train.checkpoint_every, 0, 0
    )
    steps = Steps(
        plan,
        WaveUpdates,
        GroupDealer(plan, ""),
        saves,
        position=Position(),
        recorded=0,
        held_out=[],
        previews=True,
        now=0,
    )

    def advance(number):
        if steps.updates.wants_batch:
            steps.updates.offer(batch_info(number))
        sent = (each for each in steps.advance(Membership(), 0) if isinstance(each, Outgoing))
        return [type(message).__name__ for to, message in sent if to == "rank"]

    assert advance(0) == ["Deal"]
    steps.on_message(
        Done(trainer="rank", generation=1, serial=1, figures=(Figures(weight=1, values={"loss": 1}),)), 0
    )
    for holder in plan.holders:
        steps.on_message(Folded(shard=holder, generation=1, step=1, squares=Array.from_numpy(np.ones(1))), 0)
    assert advance(1) == orders
