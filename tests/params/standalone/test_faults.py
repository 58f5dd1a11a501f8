"""Shards and Redis are frozen and killed."""

import os
import resource
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest
import torch

from paceline import LocalCluster, ParamClient, ShardRestarted, ShardUnreachable, TableLost
from paceline.client.params.shard_group import ShardGroup
from paceline.wire.messages.table_calls import StageTables
from tests.params.standalone.samples import SUM, peek, some_keys
from tests.system.harness import is_running, wait_until

KEYS = some_keys(200)
ONES = torch.ones(200, 1)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, "the process to stop")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def kill(process):
    process.kill()
    wait_until(lambda: not is_running(process), "the process to die")


def redis_of(cluster):
    family = os.getpgid(cluster.pids[0])
    children = (each for each in psutil.Process().children() if os.getpgid(each.pid) == family)
    return next(each for each in children if "-server" in each.name())


@pytest.mark.parametrize("transport", ["auto", "tcp", "bus"])
def test_a_push_that_is_sent_again_is_applied_once(cluster, connect, name, caplog):
    connect().create_sparse_table(name, dim=64, **SUM).result()
    client = connect(request_timeout=0.5, retries=100)
    client.table(name).result()
    with frozen(cluster.pids[1]):
        pushed = client.push_sparse_gradient(name, KEYS, ONES.expand(-1, 64))
        wait_until(lambda: "shard 1: no answer; sending PushSparseGradient again" in caplog.text, "a retry")
        client.push_sparse_gradient(name, KEYS, 10 * ONES.expand(-1, 64))
    pushed.result()
    assert peek(client, name, KEYS).unique().tolist() == [11]


def test_a_silent_shard_fails_the_call_and_those_behind_it(cluster, connect, name):
    connect().create_sparse_table(name, dim=1, **SUM).result()
    client = connect(request_timeout=2, retries=0)
    client.table(name).result()
    with frozen(cluster.pids[1]):
        pull, push = client.pull_sparse(name, KEYS), client.push_sparse_gradient(name, KEYS, ONES)
        with pytest.raises(ShardUnreachable, match="no answer, with request_timeout=2 and retries=0"):
            pull.result()
        with pytest.raises(ShardUnreachable, match="this call was not sent"):
            push.result()
    assert not peek(client, name, KEYS).any()


def test_every_client_is_told_what_a_shard_came_back_from(transport, tmp_path):
    def values_by_shard(client):
        rows, owners = peek(client, "saved", KEYS), client.shard_of(KEYS)
        return [rows[owners == shard].unique().item() for shard in range(2)]

    with LocalCluster(params=2) as cluster:
        client, bystander = (ParamClient(cluster.url, transport=transport) for _ in range(2))
        for table in ("saved", "unsaved"):
            client.create_sparse_table(table, dim=1, **SUM)
        for folder in ("older", "newer"):
            client.push_sparse_gradient("saved", KEYS, ONES)
            client.save(tmp_path / folder, "saved")
        client.push_sparse_gradient("saved", KEYS, ONES).result()
        kill(psutil.Process(dead := cluster.pids[1]))

        own = KEYS[client.shard_of(KEYS) == 1]
        client.push_sparse_gradient("saved", own, ONES[: len(own)])  # Nobody waits for these two.
        client.push_sparse_gradient("saved", KEYS, ONES)
        with pytest.raises(ShardRestarted, match=r"shard 1 restarted.* came back from .*newer") as told:
            peek(client, "saved", KEYS)
        assert (told.value.checkpoint, told.value.table, told.value.shards) == (
            str(tmp_path / "newer"),
            "saved",
            (1,),
        )
        assert dead not in cluster.pids
        assert values_by_shard(client) == [3, 2]
        with ParamClient(cluster.url, transport=transport) as newcomer, pytest.raises(ShardRestarted):
            newcomer.stat("saved").result()

        client.save(tmp_path / "accepted", "saved").result()
        with ParamClient(cluster.url, transport=transport) as newcomer:
            assert values_by_shard(newcomer) == [3, 2]
        with pytest.raises(ShardRestarted):
            peek(bystander, "saved", KEYS)
        client.load(told.value.checkpoint).result()
        assert values_by_shard(bystander) == [2, 2]

        for each in (client, client, bystander):
            with pytest.raises(TableLost, match="no checkpoint of it had been saved"):
                peek(each, "unsaved", KEYS)
        with pytest.raises(TableLost):
            bystander.create_sparse_table("unsaved", dim=1, **SUM).result()
        client.clear("unsaved").result()
        assert bystander.stat("unsaved").result().rows == 0

        client.stop_servers().result()
        wait_until(lambda: not any(map(psutil.pid_exists, cluster.pids)), "the shards to end")
        with pytest.raises(ShardUnreachable, match="the shards that answer are: none"):
            ParamClient(cluster.url, connect_timeout=1)
        assert not any(map(psutil.pid_exists, cluster.pids))
        for each in (client, bystander):
            each.close()


def test_no_table_is_silently_empty_when_redis_or_a_checkpoint_goes_too(tmp_path):
    with LocalCluster(params=2) as cluster, ParamClient(cluster.url, transport="bus") as client:
        for table in ("kept", "deleted"):
            client.create_sparse_table(table, dim=1, **SUM)
            client.push_sparse_gradient(table, KEYS, ONES)
            client.save(tmp_path / table, table).result()
        (tmp_path / "deleted/tables.json").unlink()

        kill(redis_of(cluster))
        client.push_sparse_gradient("kept", KEYS, ONES)
        assert peek(client, "kept", KEYS).unique().tolist() == [2]
        client.save(tmp_path / "kept", "kept").result()
        kill(psutil.Process(cluster.pids[0]))
        wait_until(lambda: isinstance(client.stat("kept").exception(), ShardRestarted), "the restart")
        assert peek(client, "kept", KEYS).unique().tolist() == [2]
        with pytest.raises(TableLost, match=r"could not load .*deleted"):
            peek(client, "deleted", KEYS)

        shard = psutil.Process(cluster.pids[1])
        shard.suspend()
        kill(redis_of(cluster))
        kill(shard)
        with ParamClient(cluster.url) as newcomer, pytest.raises(TableLost, match="no record"):
            newcomer.create_sparse_table("kept", dim=1, **SUM).result()
        assert isinstance(client.stat("kept").exception(), TableLost)
        client.load(tmp_path / "kept")
        assert np.unique(peek(client, "kept", KEYS)).tolist() == [2]


def test_a_load_is_whole_although_a_shard_dies_once_it_is_ready(tmp_path, monkeypatch):
    async def ask_all_and_kill(shards, call, expect):
        answers = await ask_all(shards, call, expect)
        if isinstance(call, StageTables) and victims:
            victims.pop().kill()
        return answers

    with LocalCluster(params=2) as cluster, ParamClient(cluster.url) as client:
        client.create_sparse_table("items", dim=1, **SUM)
        client.push_sparse_gradient("items", KEYS, ONES)
        client.save(tmp_path)
        client.push_sparse_gradient("items", KEYS, ONES).result()
        ask_all, victims = ShardGroup.ask_all, [psutil.Process(cluster.pids[1])]
        monkeypatch.setattr(ShardGroup, "ask_all", ask_all_and_kill)
        client.load(tmp_path).result()
        assert not victims
        assert peek(client, "items", KEYS).unique().tolist() == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")
def test_a_shard_outlives_more_connections_than_it_may_have_files():
    with LocalCluster() as cluster, ParamClient(cluster.url) as client:
        client.create_sparse_table("items", dim=1, **SUM)
        client.push_sparse_gradient("items", KEYS, ONES).result()
        shard = psutil.Process(cluster.pids[0])
        (address,) = (each.laddr for each in shard.net_connections() if each.status == psutil.CONN_LISTEN)
        most = shard.num_fds() + 10
        shard.rlimit(resource.RLIMIT_NOFILE, (most, most))
        with ExitStack() as callers:
            for _ in range(20):
                callers.enter_context(socket.create_connection(address))
            wait_until(lambda: shard.num_fds() >= most, "the shard to run out of files")
            assert peek(client, "items", KEYS).unique().tolist() == [1]
        with ParamClient(cluster.url, transport="tcp") as newcomer:
            assert peek(newcomer, "items", KEYS).unique().tolist() == [1]


def test_a_shard_that_is_told_to_stop_loses_no_acknowledged_push(transport):
    with LocalCluster(params=2) as cluster, ParamClient(cluster.url, transport=transport) as client:
        client.create_sparse_table("items", dim=1, **SUM)
        client.create_dense_table("dense", 10, optimizer="sum")
        for stops in (1, 2):
            pushes = [client.push_sparse_gradient("items", KEYS, ONES) for _ in range(50)]
            pushes[5].result()
            os.kill(stopped := cluster.pids[0], signal.SIGTERM)
            wait_until(lambda stopped=stopped: stopped not in cluster.pids, "the restart")
            assert peek(client, "items", KEYS).unique().tolist() == [50 * stops]
            assert not any(push.exception() for push in pushes)
        assert client.pull_dense("dense").result().shape == (10,)
