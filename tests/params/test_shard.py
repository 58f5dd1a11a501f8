import random

import numpy as np
import pytest

from paceline.base.errors import MessageError
from paceline.channel.memory import allocate
from paceline.config.tensor_spec import TensorSpec
from paceline.tables.dense.layout import lay_out
from paceline.tables.dense.table import DenseTable
from paceline.wire.messages.parameters import Accepted, Declined, Push, Write
from paceline.wire.messages.shards import Apply, Endpoint, Load, Position
from paceline_params.job.shard import Shard

TENSORS = (
    TensorSpec(name="w", dtype="float32", shape=(16,), optimizer={"lr": 1.0, "weight_decay": 0.5}),
    TensorSpec(name="b", dtype="float32", shape=(16,), role="buffer"),
)


def new_shard():
    shard, part = Shard(Endpoint(member="shard", address="", token="")), lay_out(TENSORS)
    shard.admit(2)
    shard.load(
        Load(generation=2, tensors=TENSORS, optimizer="sgd"), DenseTable(part, "sgd", allocate(part.size))
    )
    return shard


def push(shard, value, generation=2, **fields):
    return shard.push(Push(generation=generation, **fields), np.full(32, value, np.float32).data.cast("B"))


def apply(shard, step=1):
    return shard.apply(Apply(generation=shard.generation, position=Position(step=step)))


def values(shard):
    return np.frombuffer(shard.table.memory, np.float32)[[0, 16]].tolist()


def push_from_pool(shard, value, **fields):
    """As the server does with a push that came by TCP. Then the next push is read."""
    np.frombuffer(buffer := shard.pool.take(), np.float32)[:] = value
    answer = shard.push(Push(generation=2, **fields), buffer)
    shard.pool.give_back(buffer)
    np.frombuffer(buffer := shard.pool.take(), np.float32)[:] = np.nan
    shard.pool.give_back(buffer)
    return answer


def test_any_order_and_repeats_give_the_weighted_mean_and_the_first_buffers():
    gradients, weights = [0.1, 1e4, -0.7, 3.3, 1e-3], [3, 1, 0, 7, 2]
    results = set()
    for seed in range(100):
        shard, rng = new_shard(), random.Random(seed)
        order = [*range(5), *rng.choices(range(5), k=4)]
        rng.shuffle(order)
        for at, index in enumerate(order):
            assert (shard.folded() is not None) == (len(set(order[:at])) == 5)
            value = np.nan if index in order[:at] else gradients[index]
            send = rng.choice([push, push_from_pool])
            assert send(shard, value, index=index, count=5, weight=weights[index]) == Accepted()
        assert values(shard) == [0, 0]
        assert apply(shard) == apply(shard)
        results.add(tuple(values(shard)))
    assert list(results) == [pytest.approx((-np.average(gradients, weights=weights), 0.1))]


def test_other_generations_and_steps_are_declined():
    shard = new_shard()
    for fields in ({"generation": 1}, {"generation": 3}, {"step": 1}):
        assert isinstance(push(shard, 1.0, **fields), Declined)
    assert not shard.admit(1)
    assert apply(shard) is None


def test_a_fold_outlives_its_generation_until_the_next_one_pushes():
    kept, replaced = new_shard(), new_shard()
    for shard in (kept, replaced):
        push(shard, 1.0)
        shard.admit(3)
        assert shard.folded() is None
    push(replaced, 5.0, generation=3)
    assert [apply(shard) and values(shard)[0] for shard in (kept, replaced)] == [-1.0, -5.0]


@pytest.mark.parametrize("idle", [{"unused": ("w",)}, {"weight": 0}])
def test_a_parameter_without_a_gradient_is_not_stepped(idle):
    shard = new_shard()
    push(shard, 1.0)
    apply(shard)
    push(shard, 0.0, step=1, **idle)
    assert apply(shard, 2).step == 2
    assert values(shard)[0] == -1.0


def test_requests_that_do_not_fit_change_nothing():
    shard = new_shard()
    with pytest.raises(MessageError):
        shard.push(Push(generation=2), memoryview(b"short"))
    with pytest.raises(MessageError):
        shard.write(Write(generation=2, offset=126, data=b"long"))
    push(shard, 2.0)
    with pytest.raises(MessageError):
        push(shard, 1.0, index=1, count=2)
    assert apply(shard) and values(shard) == [-2.0, 2.0]
