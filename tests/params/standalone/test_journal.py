"""Shards that have a folder lose no push to a kill, with copies or without."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from paceline import JobError, LocalCluster, ParamClient, TableLost
from paceline.client.params.url import url_of
from paceline.wire.messages.table_calls import SaveCall
from paceline_params.standalone.save_manifest import commit, read_manifest
from tests.system.harness import wait_until
from tests.tables.sparse import rules

KEYS, ONES = np.arange(50), np.ones((50, 2), np.float32)


@pytest.mark.parametrize("copies", [1, 2])
def test_no_push_is_lost_or_repeated(access, start_service, tmp_path, copies):
    def start():
        return start_service("params", "--shard=0", "--shards=1", f"--saves={tmp_path}", f"--copies={copies}")

    serving = start()
    with ParamClient(url_of(access), connect_timeout=100) as client:
        client.create_sparse_table("rows", dim=2, optimizer="sum", init="zeros").result()
        for turn in range(3):
            copy = start() if copies > 1 else None
            if turn == 1:
                client.save(tmp_path / "saved").result()
                client.load(tmp_path / "saved").result()
            pushes = [client.push_sparse_gradient("rows", KEYS, ONES) for _ in range(100)]
            pushes[0].result()
            pushes += [client.push_sparse_gradient("rows", KEYS, ONES) for _ in range(100)]
            serving.kill()
            serving = copy or start()
            client.flush().result()
            assert client.pull_sparse("rows", KEYS).result().tolist() == (200 * (turn + 1) * ONES).tolist()
        client.stop_servers().result()
    assert serving.wait() == 0
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]


def test_a_restart_outlasts_a_rules_error_remembers_its_save_and_needs_the_rule(
    access, start_service, tmp_path
):
    def start(*rule):
        return start_service("params", "--shard=0", "--shards=1", f"--saves={tmp_path}", *rule)

    rule, saved = f"{Path(rules.__file__)}:Momentum", tmp_path / "saved"
    serving = start(f"--rule={rule}")
    with ParamClient(url_of(access), connect_timeout=100) as client:
        client.create_sparse_table("rows", dim=2, optimizer="sum", init="zeros").result()
        client.save(saved).result()
        client.create_sparse_table("failing", dim=2, optimizer=rule, options={"fail": True}).result()
        with pytest.raises(JobError, match="the rule gave up"):
            client.push_sparse_gradient("failing", KEYS, ONES).result()
        client.push_sparse_gradient("rows", KEYS, ONES).result()
        serving.kill()
        serving.wait()
        assert start().wait() == 2
        start(f"--rule={rule}")
        assert client.pull_sparse("rows", KEYS).result().tolist() == ONES.tolist()
        client.save(saved).result()


def test_a_commit_that_is_repeated_keeps_its_save(tmp_path):
    with LocalCluster(params=1) as cluster, ParamClient(cluster.url) as client:
        client.create_sparse_table("rows", dim=2).result()
        client.save(tmp_path).result()
    manifest, before = read_manifest(str(tmp_path)), set(tmp_path.iterdir())
    commit(SaveCall(folder=str(tmp_path), save=manifest.save, mode="checkpoint", tables=("rows",)), manifest)
    assert set(tmp_path.iterdir()) == before


def test_a_lost_table_does_not_fail_stat_and_save_of_the_others(tmp_path):
    with LocalCluster(params=1) as cluster, ParamClient(cluster.url) as client:
        client.create_sparse_table("lost", dim=2).result()
        os.kill(pid := cluster.pids[0], signal.SIGKILL)
        wait_until(lambda: cluster.pids[:1] not in ([], [pid]), "the restart")
        client.create_sparse_table("kept", dim=2).result()
        client.push_sparse_gradient("kept", KEYS, ONES).result()
        stats = client.stat().result()
        assert (stats["kept"].rows, stats["kept"].lost) == (50, None) and "is lost" in stats["lost"].lost
        client.load(client.save(tmp_path).result()).result()
        with pytest.raises(TableLost):
            client.stat("lost").result()
