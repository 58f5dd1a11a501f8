"""The params service alone with Redis, fed by hand."""

import asyncio
import base64
import json
import os
import socket
import struct
from contextlib import closing

import numpy as np
import pytest

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.bus.membership import Membership
from paceline.channel.connection import Connection
from paceline.channel.handshake import authenticate_to_listener
from paceline.channel.memory import Segment
from paceline.config.tensor_spec import TensorSpec
from paceline.transport.links import open_link
from paceline.wire.messages.parameters import PIECE_BYTES, Accepted, Pull, Pulled, Push, Share
from paceline.wire.messages.shards import Applied, Apply, Load, Position, ShardState
from tests.system.harness import paceline

WEIGHT = {"name": "w", "dtype": "float32", "shape": [2], "optimizer": {"lr": 0.5}}


def test_a_step_as_json_lines(access, start_service):
    def encoded(*numbers):
        return {"base64": base64.b64encode(struct.pack("<2f", *numbers)).decode()}

    messages = [
        {"type": "Load", "tensors": [WEIGHT], "optimizer": "sgd"},
        {"type": "Write", "offset": 0, "data": encoded(10, 20)},
        {"type": "Upload", "upload": "u", "offset": 0, "data": encoded(3, 4)},
        {"type": "Push", "upload": "u"},
        {"type": "AskFolded"},
        {"type": "Apply", "position": {"step": 1}},
        {"type": "Pull", "step": 1, "start": 0, "stop": 8},
    ]
    start_service("params", "--member", "shard")
    options = {"env": os.environ | access.environment()}
    lines = "\n".join(json.dumps({"generation": 1, **message}) for message in messages)
    paceline("bus", "send", "shard", "--job-id", access.job_id, "--reply-to", "me", input=lines, **options)
    printed = paceline("bus", "tail", "me", "--job-id", access.job_id, "--count", len(messages), **options)
    answers = [json.loads(line) for line in printed.splitlines()]
    assert [answer["type"] for answer in answers] == [
        "ShardState",
        *["Accepted"] * 3,
        "Folded",
        "Applied",
        "Pulled",
    ]
    assert answers[4]["squares"]["values"] == [25.0]
    assert answers[6]["data"] == encoded(8.5, 18)
    assert "line 1: malformed Load" in paceline(
        "bus", "send", "shard", input='{"type": "Load"}', status=2, **options
    )


async def test_a_direct_connection_takes_the_secret_and_survives_junk(access, bus, start_service):
    start_service("params", "--member", "shard")
    load = Load(generation=1, tensors=(TensorSpec(**WEIGHT),), optimizer="sgd")
    endpoint = (await bus.request("shard", load, ShardState)).endpoint
    address = Address.parse(endpoint.address)

    with (
        closing(await Connection.open(address)) as stranger,
        pytest.raises(InputError, match="another secret"),
    ):
        await authenticate_to_listener(stranger, endpoint, "wrong")
    for junk in (struct.pack("<IQ", 2**32 - 1, 0), struct.pack("<IQ", 1, 0) + b"\xc1"):
        with socket.create_connection(address) as raw:
            raw.sendall(junk)
            assert len(await asyncio.to_thread(raw.makefile("rb").read)) < 200
    with closing(await Connection.open(address)) as oversized:
        await authenticate_to_listener(oversized, endpoint, access.secret)
        await oversized.send(Push(generation=1), memoryview(bytes(12)))
        with pytest.raises(ConnectionResetError):
            await oversized.receive()

    with closing(await Connection.open(address)) as connection:
        await authenticate_to_listener(connection, endpoint, access.secret)
        await connection.send(Push(generation=1), np.float32([2, 4]).data.cast("B"))
        await connection.expect(Accepted)
        await bus.request("shard", Apply(generation=1, position=Position(step=1)), Applied)
        await connection.send(Pull(generation=1, step=1, start=0, stop=8))
        assert await connection.receive() == (Pulled(), 8)
        await connection.read_into((weights := np.empty(2, np.float32)).data.cast("B"))
    assert weights.tolist() == [-1, -2]

    membership = Membership()
    while [beat.refused for beat in membership.live("params")] != [4]:
        await asyncio.sleep(0.05)
        await membership.catch_up(bus)


async def test_a_push_and_a_pull_of_many_pieces_on_every_carrier(access, bus, start_service):
    start_service("params", "--member", "shard")
    count = 5 * PIECE_BYTES // 4 + 3
    load = Load(generation=1, tensors=(TensorSpec(**WEIGHT | {"shape": [count]}),), optimizer="sgd")
    endpoint = (await bus.request("shard", load, ShardState)).endpoint
    gradients, weights = Segment(4 * count), np.empty(count, np.float32)
    np.frombuffer(gradients.memory, np.float32)[:] = np.arange(count)
    nearest = "shared memory" if gradients.ref else "direct TCP"
    carriers = {"bus": "Redis streams", "tcp": "direct TCP", "auto": nearest}
    for step, (transport, carrier) in enumerate(carriers.items()):
        share = gradients.ref and Share(generation=1, step=step, gradients=gradients.ref)
        with closing(await open_link(bus, endpoint, access.secret, transport, share)) as link:
            assert link.carrier == carrier
            await link.push(Push(generation=1, step=step), gradients.memory)
            await bus.request("shard", Apply(generation=1, position=Position(step=step + 1)), Applied)
            pull = Pull(generation=1, step=step + 1, start=0, stop=4 * count)
            await link.pull(pull, weights.data.cast("B"))
            assert np.array_equal(weights, -0.5 * (step + 1) * np.arange(count))
            with pytest.raises(OSError, match=f"shard is at step {step + 1}"):
                await link.pull(pull.model_copy(update={"step": step}), weights.data.cast("B"))
