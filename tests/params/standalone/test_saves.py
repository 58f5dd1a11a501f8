import asyncio
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from pyarrow import parquet
from safetensors.numpy import load_file

from paceline import InputError, JobError
from paceline.client.params.shard_group import ShardGroup
from paceline.wire.messages.table_calls import CommitSave
from tests.params.standalone.samples import SUM, peek, some_floats, some_keys

KEYS = some_keys(3000)


def test_a_checkpoint_goes_on_alike_on_another_number_of_shards(connect, other_cluster, name, tmp_path):
    def train(client, steps):
        for step in steps:
            client.push_sparse_gradient(name, KEYS[step::2], some_floats(len(KEYS[step::2]), 8, seed=step))
            client.push_dense_gradient(dense, some_floats(20_000, seed=step))
        return peek(client, name, KEYS), client.pull_dense(dense).result()

    two, three, dense = connect(), connect(other_cluster.url), f"{name}-d"
    three.create_sparse_table(name, dim=8, optimizer="adam", admission=2)
    three.create_dense_table(dense, 20_000, optimizer="adam")
    train(three, range(3))
    assert three.save(tmp_path).result() == str(tmp_path)
    for table in (name, dense):
        two.load(tmp_path, table).result()
    assert two.table(name).result() == three.table(name).result()
    assert two.stat(name).result().candidates == three.stat(name).result().candidates > 0
    assert all(map(torch.equal, train(two, range(3, 6)), train(three, range(3, 6))))


def test_all_tables_and_the_global_step_go_and_come_back_together(connect, other_cluster, name, tmp_path):
    client = connect(other_cluster.url)
    client.create_sparse_table(name, dim=1, **SUM)
    client.create_dense_table(f"{name}-d", 5, optimizer="sum")
    client.push_sparse_gradient(name, KEYS, torch.ones(len(KEYS), 1))
    client.push_dense_gradient(f"{name}-d", torch.ones(5))
    step = client.push_global_step(7).result()
    client.save(tmp_path)
    assert client.shrink().result() >= len(KEYS)
    client.clear()
    assert {each.rows for each in client.stat().result().values() if each.kind == "sparse"} == {0}
    assert (client.push_global_step(0).result(), client.pull_dense(f"{name}-d").result().sum()) == (0, 0)
    client.load(tmp_path)
    assert (client.push_global_step(0).result(), client.pull_dense(f"{name}-d").result().sum()) == (step, 5)
    assert peek(client, name, KEYS).unique().tolist() == [1]


def test_a_base_and_its_deltas_equal_the_table(connect, other_cluster, name, tmp_path):
    client, serving = connect(), connect(other_cluster.url)
    base, first, second = (tmp_path / each for each in ("base", "first", "second"))
    client.create_sparse_table(name, dim=4, optimizer="adagrad")
    with pytest.raises(InputError, match="save a base first"):
        client.save(first, name, "delta").result()
    client.push_sparse_gradient(name, KEYS, some_floats(3000, 4), clicks=np.arange(3000) % 3 > 0)
    client.save(base, name, "base")
    client.push_sparse_gradient(name, KEYS[1:3], some_floats(2, 4))
    client.save(first, name, "delta")
    assert client.shrink(name).result() == 1000
    client.save(second, name, "delta").result()
    assert sum(each.stat().st_size for each in first.glob("*.bin")) == 2 * (16 + 4 * 4)

    serving.create_sparse_table(name, dim=4, optimizer="sgd")
    serving.load([base, first, second])
    assert serving.stat(name).result().rows == 2000
    assert torch.equal(peek(serving, name, KEYS), peek(client, name, KEYS))
    for wrong in ([base, second], [base, first, first], [first], [base, base]):
        with pytest.raises(InputError, match=r"does not follow|or a base and its deltas"):
            serving.load(wrong).result()

    client.push_sparse_gradient(name, KEYS[1:2], some_floats(1, 4), shows=np.array([50]))
    client.save(base, name, "base", threshold=3).result()
    serving.load(base)
    assert serving.stat(name).result().rows == 1


def test_a_checkpoint_amid_a_delta_keeps_the_chain(connect, name, tmp_path, monkeypatch):
    async def ask_after_a_checkpoint(shards, index, call, expect):
        if isinstance(call, CommitSave) and call.folder.endswith("first"):
            other.push_sparse_gradient(name, KEYS[:9], torch.ones(9, 1))
            await asyncio.wait_for(other.save(tmp_path / "checkpoint", name), 60)
        return await ask(shards, index, call, expect)

    client, other, ask = connect(), connect(), ShardGroup.ask
    monkeypatch.setattr(ShardGroup, "ask", ask_after_a_checkpoint)
    client.create_sparse_table(name, dim=1, **SUM)
    client.save(tmp_path / "base", name, "base")
    client.push_sparse_gradient(name, KEYS, torch.ones(3000, 1))
    client.save(tmp_path / "first", name, "delta")
    client.save(tmp_path / "second", name, "delta").result()
    client.load([tmp_path / each for each in ("base", "first", "second")]).result()
    assert peek(client, name, KEYS).flatten().tolist() == [2] * 9 + [1] * 2991


def test_a_failed_load_leaves_the_table_as_it_was_on_every_shard(client, name, tmp_path):
    def spoiled(label, pattern, change):
        (file,) = shutil.copytree(tmp_path / "good", tmp_path / label).glob(pattern)
        file.write_bytes(change(file.read_bytes())) if change else file.unlink()
        return tmp_path / label

    client.create_sparse_table(name, dim=1, **SUM)
    client.push_sparse_gradient(name, KEYS, torch.ones(3000, 1))
    client.save(tmp_path / "good", name)
    client.push_sparse_gradient(name, KEYS, torch.ones(3000, 1)).result()
    newer = lambda raw: json.dumps(json.loads(raw) | {"format": 2}).encode()  # noqa: E731
    failures = {
        "shard-1.bin does not match its checksum": spoiled("cut", "*-1.bin", lambda raw: raw[:-1]),
        "shard-0.bin is missing": spoiled("gone", "*-0.bin", None),
        "tables.json does not match": spoiled("edited", "*.json", lambda raw: raw.replace(b"0.05", b"0.5")),
        "from a newer Paceline": spoiled("newer", "*.json", newer),
        "name a folder that `save` wrote": tmp_path / "absent",
    }
    for cause, folder in failures.items():
        assert cause in str(client.load(folder).exception())
        assert peek(client, name, KEYS).unique().tolist() == [2]
    assert "has no table 'other'" in str(client.load(tmp_path / "good", "other").exception())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dim": 3}, "is sparse with dim 3, but sparse with dim 2"),
        ({"dim": 2, "optimizer": "adam"}, "a base carries the weights alone"),
        ({"dim": 2, "max_bytes": 9000}, "Raise max_bytes"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(connect, other_cluster, name, tmp_path, settings, cause):
    source, target = connect(), connect(other_cluster.url)
    source.create_sparse_table(name, dim=2)
    source.pull_sparse(name, KEYS)
    source.save(tmp_path, name).result()
    target.create_sparse_table(name, **settings)
    rows = target.pull_sparse(name, KEYS[:9]).result()
    assert cause in str(target.load(tmp_path).exception())
    assert torch.equal(peek(target, name, KEYS[:9]), rows)


def test_a_folder_is_saved_to_again_only_if_that_loses_nothing(client, name, tmp_path):
    for table in (name, f"{name}-b"):
        client.create_sparse_table(table, dim=1, **SUM)
    for _ in range(2):
        client.push_sparse_gradient(name, KEYS, torch.ones(3000, 1))
        client.save(tmp_path, name).result()
    for table, mode in ((f"{name}-b", "checkpoint"), (name, "base")):
        with pytest.raises(InputError, match="which this would destroy"):
            client.save(tmp_path, table, mode).result()
    assert len(list(tmp_path.iterdir())) == 1 + client.num_servers
    with pytest.raises(JobError, match=r"tables\.json"):
        client.save(tmp_path / "tables.json/inside", name).result()
    client.clear(name)
    client.load(tmp_path)
    assert peek(client, name, KEYS).unique().tolist() == [2]


def test_a_save_amid_pushes_tears_no_weights_from_their_state(connect, name, tmp_path):
    """Under gradients of 1, a row's next step tells how many steps its state has had."""
    pusher, saver, ones = connect(), connect(), torch.ones(3000, 1)
    pusher.create_sparse_table(name, dim=1, optimizer="adagrad", lr=1, init="zeros")
    pusher.push_sparse_gradient(name, KEYS, ones).result()
    saved, pushes = saver.save(tmp_path, name), 1
    while not saved.done():
        pusher.push_sparse_gradient(name, KEYS, ones).result()
        pushes += 1
    saver.load(tmp_path)
    before = peek(saver, name, KEYS)
    saver.push_sparse_gradient(name, KEYS, ones)
    steps = ((before - peek(saver, name, KEYS)) ** -2 - 1).round().long()
    walk = torch.arange(1, pushes + 1).rsqrt().cumsum(0)
    torch.testing.assert_close(-before, walk[steps - 1])


def test_exports(client, name, tmp_path):
    client.create_sparse_table(name, dim=3)
    assert client.export_table(name, tmp_path / "empty.parquet").result() == 0
    assert parquet.read_table(tmp_path / "empty.parquet").num_rows == 0
    client.push_sparse_gradient(name, KEYS, some_floats(3000, 3), shows=np.full(3000, 2))
    assert client.export_table(name, tmp_path / "t.safetensors").result() == 3000
    assert client.export_table(name, tmp_path / "t.parquet").result() == 3000
    tensors, columns = load_file(tmp_path / "t.safetensors"), parquet.read_table(tmp_path / "t.parquet")
    assert sorted(tensors["keys"]) == sorted(KEYS.view(np.int64))
    assert np.array_equal(tensors["weights"], peek(client, name, tensors["keys"]))
    expected = {key: each.tolist() for key, each in tensors.items()}
    assert columns.to_pydict() == expected | {"shows": [2] * 3000, "clicks": [0] * 3000}

    client.create_dense_table(f"{name}-d", 9000)
    client.push_dense_param(f"{name}-d", values := some_floats(9000))
    for file in ("d.safetensors", "d.parquet"):
        assert client.export_table(f"{name}-d", tmp_path / file).result() == 9000
    assert np.array_equal(load_file(tmp_path / "d.safetensors")["weights"], values)
    assert parquet.read_table(tmp_path / "d.parquet").to_pydict() == {"weights": values.tolist()}
    with pytest.raises(InputError, match=r"ends in \.parquet or \.safetensors"):
        client.export_table(name, tmp_path / "t.csv").result()


@pytest.mark.parametrize("transport", ["tcp"])
def test_the_end_of_a_process_waits_for_its_exports(cluster, client, name, tmp_path):
    client.create_sparse_table(name, dim=1)
    client.pull_sparse(name, KEYS).result()
    script = f"""
import os, paceline
client = paceline.ParamClient(os.environ["URL"])
for file in ("t.parquet", "t.safetensors"):
    client.export_table({name!r}, file)
"""
    environment = os.environ | {"URL": cluster.url}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=120)
    assert parquet.read_table(tmp_path / "t.parquet").num_rows == 3000
    assert len(load_file(tmp_path / "t.safetensors")["keys"]) == 3000
