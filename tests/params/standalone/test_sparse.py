import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from paceline import InputError, JobError
from paceline.client.params.shard_group import ShardGroup
from paceline.config.table import TableConfig
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.table import SparseTable
from tests.params.standalone.samples import SUM, peek, some_floats, some_keys


@pytest.mark.parametrize("transport", ["auto", "tcp", "bus"])
@pytest.mark.parametrize("count", [5, 40_000, 150_000], ids=["few", "several pieces", "more than a window"])
def test_shards_agree_with_one_table_in_this_process(client, name, count):
    settings = {"dim": 16, "optimizer": "adam", "lr": 0.1}
    client.create_sparse_table(name, **settings).result()
    local, keys = SparseTable(name, TableConfig(**settings)), some_keys(count)
    assert np.array_equal(client.pull_sparse(name, keys).result(), local.pull(keys, "create"))
    for step in range(3):
        batch, grads = np.random.default_rng(step).choice(keys, count), some_floats(count, 16, seed=step)
        client.push_sparse_gradient(name, batch, grads, lr_factor=0.5)
        local.push(RowGradients.of(batch, grads.numpy()), 0.5)
    assert np.array_equal(peek(client, name, keys), local.pull(keys, "zeros"))
    stat = client.stat(name).result()
    assert (stat.kind, stat.rows) == ("sparse", count)
    assert stat.rows_by_shard == tuple(np.bincount(client.shard_of(keys), minlength=client.num_servers))
    assert stat.bytes > count * 16 * 4 * 3
    assert client.stat().result()[name] == stat


def test_keys_of_any_shape_and_outs_of_any_layout(client, name):
    client.create_sparse_table(name, dim=3).result()
    keys, values = torch.tensor([[1, -1], [2, 3]]), some_floats(2, 2, 3)
    client.push_sparse_param(name, keys.T, values.transpose(0, 1))
    assert torch.equal(client.pull_sparse(name, keys).result(), values)
    assert torch.equal(peek(client, name, np.array(2**64 - 1, np.uint64)), values[0, 1])
    assert peek(client, name, keys[:0]).shape == (0, 2, 3)
    client.push_sparse_gradient(name, keys[:0], values[:0]).result()
    for out in (torch.empty(2, 2, 3), torch.empty(3, 2, 2).permute(1, 2, 0)):
        assert client.pull_sparse(name, keys, out=out).result() is out
        assert torch.equal(out, values)
    client.pull_sparse(name, keys, out=(array := np.empty((2, 2, 3), np.float32))).result()
    assert np.array_equal(array, values)


def test_plain_python_keys_and_numpy_settings(client, name):
    client.create_sparse_table(name, 1, **SUM)
    client.push_sparse_gradient(name, [0, 2**64 - 1, -1, 2**63 + 1], torch.ones(4, 1))
    keys = np.array([0, 2**64 - 1, 2**63 + 1, 2**63], np.uint64)
    assert (
        peek(client, name, keys).tolist() == peek(client, name, list(keys)).tolist() == [[1], [2], [1], [0]]
    )
    assert peek(client, name, []).shape == (0, 1)
    dense = client.create_dense_table(f"{name}-d", np.int64(3), lr=np.float32(0.5)).result().dense
    assert dense.arguments == {"lr": 0.5}


def test_a_pull_for_inference_creates_nothing(client, name):
    client.create_sparse_table(name, dim=2).result()
    assert not peek(client, name, some_keys(50)).any()
    assert client.stat(name).result().rows == 0


@pytest.mark.parametrize("transport", ["auto", "tcp", "bus"])
def test_calls_keep_their_order_and_copy_their_arguments(client, name):
    client.create_sparse_table(name, dim=64, **SUM)
    keys, grads, pulls = some_keys(400), torch.empty(400, 64), []
    for step in range(1, 11):
        client.push_sparse_gradient(name, scratch := keys.copy(), grads.fill_(step))
        pulls.append(client.pull_sparse(name, scratch))
        scratch[:] = 7
    assert [pull.result().unique().item() for pull in pulls] == np.cumsum(range(1, 11)).tolist()


async def test_futures_can_be_awaited(client, name):
    await client.create_sparse_table(name, dim=1, **SUM)
    await asyncio.gather(
        *(client.push_sparse_gradient(name, some_keys(9), torch.ones(9, 1)) for _ in range(4))
    )
    assert (await client.pull_sparse(name, some_keys(9))).tolist() == [[4]] * 9
    with pytest.raises(InputError, match="no table"):
        await client.stat("absent")


def test_many_threads_share_a_client(client, name):
    client.create_sparse_table(name, dim=1, **SUM).result()

    def count_to_ten(thread):
        keys = np.array([0, 1, 100 + thread, 200 + thread])
        for step in range(1, 11):
            client.push_sparse_gradient(name, keys, torch.ones(4, 1))
            assert client.pull_sparse(name, keys).result()[2:].tolist() == [[step]] * 2

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(count_to_ten, range(8)))
    assert peek(client, name, np.array([0, 1])).tolist() == [[80]] * 2


def test_waiting_pulls_go_as_one_and_a_wrong_one_fails_alone(cluster, client, name):
    client.create_sparse_table(name, dim=2).result()
    keys, values = some_keys(400), some_floats(400, 2)
    client.push_sparse_param(name, keys, values).result()
    os.kill(cluster.pids[0], signal.SIGSTOP)
    try:
        client.start_profiler()
        with ThreadPoolExecutor(8) as threads:
            pulls = list(threads.map(lambda part: client.pull_sparse(name, part), np.split(keys, 8)))
        wrong = client.pull_sparse(name, keys, out=torch.empty(400, 3))
    finally:
        os.kill(cluster.pids[0], signal.SIGCONT)
    assert torch.equal(torch.cat([pull.result() for pull in pulls]), values)
    assert "out should have the shape [400, 2]" in str(wrong.exception())
    (timing,) = [each for each in client.stop_profiler().result() if each.table == name]
    assert (timing.operation, timing.calls) == ("pull_sparse", client.num_servers)
    assert 0 < timing.longest <= timing.seconds
    with pytest.raises(InputError, match="call start_profiler first"):
        client.stop_profiler().result()


def test_an_identical_table_may_be_created_again(connect, name):
    first, second = connect(), connect()
    made = first.create_sparse_table(name, dim=4, optimizer="adagrad").result()
    rows = first.pull_sparse(name, some_keys(9)).result()
    assert second.create_sparse_table(name, dim=4, optimizer="AdaGrad", lr=0.05).result() == made
    assert torch.equal(peek(second, name, some_keys(9)), rows)
    assert (made.sparse.dim, made.accessor.slots) == (4, {"sum": 4})
    assert second.table(name).result() == made
    with pytest.raises(InputError, match="dim is 4, not 5"):
        second.create_sparse_table(name, dim=5, optimizer="adagrad").result()
    with pytest.raises(InputError, match="it is sparse"):
        second.create_dense_table(name, 4).result()


def test_shows_and_clicks_decide_admission_and_shrink(client, name):
    client.create_sparse_table(name, dim=1, admission=3, **SUM)
    keys = np.arange(4)
    counts = {"shows": torch.tensor([1, 3, 3, 20]), "clicks": np.array([False, False, True, False])}
    client.push_sparse_gradient(name, keys, torch.ones(4, 1), **counts)
    assert peek(client, name, keys).flatten().tolist() == [0, 1, 1, 1]
    assert client.stat(name).result().candidates == 1
    assert client.shrink(name).result() == 1
    assert client.shrink(name, threshold=1.5).result() == 1
    assert peek(client, name, keys).flatten().tolist() == [0, 0, 0, 1]


def test_a_push_to_one_named_shard(client, name):
    client.create_sparse_table(name, dim=1, **SUM)
    keys = some_keys(40)
    own = keys[client.shard_of(keys) == 1]
    client.push_sparse_gradient(name, own, torch.ones(len(own), 1), shard=1).result()
    with pytest.raises(InputError, match="some keys belong to shard 0"):
        client.push_sparse_gradient(name, keys, torch.ones(40, 1), shard=1).result()
    assert client.stat(name).result().rows_by_shard == (0, len(own))
    assert peek(client, name, own).unique().tolist() == [1]


def test_geo_gives_each_client_what_has_changed_for_it(connect, name):
    def changes(client):
        keys, values = client.pull_geo_param(name).result()
        return dict(zip(keys.tolist(), values.flatten().tolist(), strict=True))

    one, other = connect(), connect()
    one.create_sparse_table(name, dim=1, **SUM)
    one.push_sparse_param(name, np.arange(3), torch.ones(3, 1)).result()
    assert changes(one) == changes(other) == {0: 1, 1: 1, 2: 1}
    one.push_sparse_gradient(name, np.array([1, 1, -9]), torch.ones(3, 1))
    assert changes(one) == {1: 3, -9: 1}
    assert changes(one) == {}
    other.push_sparse_gradient(name, np.array([2]), torch.ones(1, 1))
    assert changes(other) == {1: 3, -9: 1, 2: 2}
    assert changes(one) == {2: 2}


def test_a_users_rule_is_only_ever_loaded_at_the_start(client, name):
    client.create_sparse_table(name, dim=1, optimizer="rules.py:Momentum", lr=1, init="zeros")
    for _ in range(2):
        client.push_sparse_gradient(name, some_keys(9), torch.ones(9, 1))
    assert peek(client, name, some_keys(9)).unique().item() == pytest.approx(-2.9)
    assert client.table(name).result().accessor.slots == {"velocity": 1}
    with pytest.raises(InputError, match=r"start it with --rule mine\.py:Other"):
        client.create_sparse_table(f"{name}-a", dim=1, optimizer="mine.py:Other").result()
    client.create_sparse_table(f"{name}-b", dim=1, optimizer="rules.py:Momentum", options={"fail": True})
    with pytest.raises(JobError, match="the rule gave up"):
        client.push_sparse_gradient(f"{name}-b", some_keys(9), torch.ones(9, 1)).result()


def test_a_full_table_refuses_and_serves_on(client, name):
    client.create_sparse_table(name, dim=4, max_bytes=10_000)
    with pytest.raises(JobError, match="Raise max_bytes"):
        client.pull_sparse(name, some_keys(1000)).result()
    assert client.pull_sparse(name, some_keys(10)).result().any()


def test_a_bad_call_changes_nothing_on_any_shard(client, name):
    client.create_sparse_table(name, dim=2, **SUM)
    keys, ones, push = some_keys(30), torch.ones(30, 2), client.push_sparse_gradient
    last_is = lambda value: torch.cat([ones[1:], torch.full((1, 2), value)])  # noqa: E731
    failures = {
        f"Did you mean '{name}'": push(name + "x", keys, ones),
        "keys should be uint64 or int64, not float64": push(name, keys.astype(float), ones),
        "keys should be a tensor or a numpy array, not str": client.pull_sparse(name, "1"),
        "keys should be whole numbers of 64 bits, not 1.5": client.pull_sparse(name, [1, 1.5]),
        f"64 bits, not {2**64}": client.pull_sparse(name, [2**64]),
        "out is reversed": client.pull_sparse(name, keys, out=ones.numpy()[::-1]),
        "or expanded": client.pull_sparse(name, keys, out=ones[:1].expand(30, 2)),
        "grads should be float32, not bfloat16": push(name, keys, ones.bfloat16()),
        "grads should have the shape [30, 2], not [30, 3]": push(name, keys, torch.ones(30, 3)),
        "grads should have the shape of the keys": push(name, keys, ones[1:]),
        "a gradient for table": push(name, keys, last_is(torch.nan)),
        "is not finite": push(name, keys, last_is(-torch.inf)),
        "the sum of a key's gradients": push(name, np.repeat(keys[:15], 2), ones * 3e38),
        "a value for table": client.push_sparse_param(name, keys, last_is(torch.nan)),
        "shows should have the shape [30]": push(name, keys, ones, shows=ones),
        "clicks must be finite": push(name, keys, ones, clicks=-ones[:, 0]),
        "lr_factor should be a finite number": push(name, keys, ones, lr_factor=float("nan")),
        "there is no shard 2 of 2": push(name, keys, ones, shard=2),
        "out should be float32": client.pull_sparse(name, keys, out=ones.double()),
        "is sparse, and this needs a dense one": client.push_dense_gradient(name, ones),
        "Did you mean 'dim'": client.create_sparse_table("other", dimm=2),
        "a table's name is up to 64": client.create_sparse_table("a/b", dim=2),
    }
    for cause, future in failures.items():
        assert isinstance(future.exception(), InputError)
        assert cause in str(future.exception())
    assert client.stat(name).result().rows == 0


def test_flush_and_close_raise_what_nobody_has_seen(client, name):
    client.create_sparse_table(name, dim=2, **SUM)
    pushed = client.push_sparse_gradient(name, some_keys(3), torch.ones(3, 2))
    client.flush().result()
    assert pushed.done()
    client.push_sparse_gradient(name, some_keys(3), torch.ones(3, 5))
    with pytest.raises(InputError, match="should have the shape"):
        client.flush().result()
    client.flush().result()
    client.shrink("absent")
    with pytest.raises(InputError, match="no table 'absent'"):
        client.close()
    with pytest.raises(InputError, match="closed"):
        client.stat(name)


def test_repeated_keys_travel_once_and_change_no_result(client, name, monkeypatch):
    settings = {"dim": 4, "optimizer": "adagrad", "lr": 0.1, "admission": 3}
    client.create_sparse_table(name, **settings).result()
    local, rng, sent = SparseTable(name, TableConfig(**settings)), np.random.default_rng(0), []
    send = ShardGroup.send

    async def send_and_count(shards, by_shard, *arguments):
        sent.append(sum(getattr(each.call, "count", 0) for each in by_shard.values()))
        return await send(shards, by_shard, *arguments)

    monkeypatch.setattr(ShardGroup, "send", send_and_count)
    for step in range(3):
        keys, grads = rng.zipf(1.1, (50, 100)).astype(np.uint64), some_floats(100, 50, 4, seed=step).numpy()
        flat, clicks = keys.T.flatten(), rng.integers(2, size=(100, 50))
        client.push_sparse_gradient(name, keys.T, grads, clicks=clicks)
        local.push(RowGradients.of(flat, grads.reshape(-1, 4), None, clicks.flatten().astype(np.float32)))
        rows = client.pull_sparse(name, keys.T).result()
        assert np.array_equal(rows, local.pull(flat, "create").reshape(100, 50, 4))
        assert sent[-2:] == [len(np.unique(keys))] * 2
    stat = client.stat(name).result()
    assert (stat.rows, stat.candidates) == (local.store.count, local.candidates.count)
    with pytest.raises(InputError, match="the sum of a key's gradients"):
        client.push_sparse_gradient(name, keys, np.full((50, 100, 4), 1e37, np.float32)).result()
