"""`paceline-params stat` and the others, on standalone shards and on a job's."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from paceline import InputError, LocalCluster, ParamClient
from tests.params.standalone.samples import peek
from tests.system.harness import Run, wait_until
from tests.system.test_sparse_tables import write_job


def tool(*arguments, status=0, url="", **options):
    command = [sys.executable, "-m", "paceline_params", *map(str, arguments)]
    environment = os.environ | {"PACELINE_REDIS_URL": url}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def test_the_tools_on_standalone_shards(tmp_path):
    with LocalCluster() as cluster, ParamClient(cluster.url) as client:
        here = {"url": cluster.url, "cwd": tmp_path}
        client.create_sparse_table("items", dim=2)
        client.push_sparse_gradient(
            "items", np.arange(1500), torch.ones(1500, 2), clicks=np.arange(1500) < 400
        )
        rows = peek(client, "items", np.arange(1500))
        assert tool("save", "saved", **here) == f"{tmp_path}/saved\n"
        assert tool("shrink", "items", "--threshold", 0.5, **here) == "removed 1,100 rows\n"
        assert tool("export", "items", "items.safetensors", "--transport=bus", **here).startswith(
            "wrote 400 rows"
        )
        assert sorted(load_file(tmp_path / "items.safetensors")["keys"]) == list(range(400))

        os.kill(dead := cluster.pids[0], signal.SIGKILL)
        wait_until(lambda: cluster.pids != [dead], "the restart")
        _, line, warning = tool("stat", "--timeout", 60, **here).splitlines()
        assert line.split()[:3] == ["items", "sparse", "1,500"]
        assert warning.startswith("warning: shard 0 restarted")

        assert "give --all" in tool("clear", status=2, **here)
        tool("clear", "--all", **here)
        assert client.stat("items").result().rows == 0
        tool("load", "saved", **here)
        assert torch.equal(peek(client, "items", np.arange(1500)), rows)
    assert "set PACELINE_REDIS_URL" in tool("stat", status=2)
    assert "give --shards" in tool("serve", "--shard", 2, "--shards", 2, status=2)


def test_a_running_jobs_tables_can_be_read_and_not_changed(tmp_path):
    job = write_job(tmp_path, tables={"features": {"dim": 5}})
    with pytest.raises(InputError, match="no `paceline run` is running"):
        ParamClient.from_job(job)
    with Run(job, "train.steps=1000000", "replicas.params=2") as run:
        run.until_step(3)
        for transport in ("tcp", "bus"):
            with ParamClient.from_job(job, transport=transport) as client:
                assert (client.num_servers, client.table("features").result().sparse.dim) == (2, 5)
                assert client.export_table("features", tmp_path / "t.safetensors").result() > 30
                keys = load_file(tmp_path / "t.safetensors")["keys"]
                assert peek(client, "features", keys).any(dim=1).all()
                assert not peek(client, "features", np.array([12345])).any()
                refused = (
                    client.pull_sparse("features", keys),
                    client.push_sparse_gradient("features", keys[:1], torch.ones(1, 5)),
                    client.shrink(),
                    client.clear(),
                    client.load(tmp_path),
                    client.stop_servers(),
                )
                assert all("only its own steps may change them" in str(each.exception()) for each in refused)
        assert json.loads(tool("stat", "--json", "--job", run.out))["features"]["rows"] >= len(keys)
        assert "only its own steps" in tool("clear", "features", "--job", job, status=2)
        with ParamClient.from_job(run.out) as client:
            client.start_profiler().result()
            run.until_step(run.step + 30)
            timed = {(each.operation, each.table) for each in client.stop_profiler().result()}
        assert timed >= {("pull_rows", "features"), ("push", ""), ("apply", "")}
        assert tool("profile", "--seconds", 0.2, "--job", job).startswith("operation")


def test_a_save_never_replaces_a_checkpoint_that_the_tables_have_not_grown_from(tmp_path):
    keys = np.arange(100)
    with LocalCluster(params=2) as cluster, ParamClient(cluster.url) as client:
        here = {"url": cluster.url, "cwd": tmp_path}
        client.create_sparse_table("items", dim=1, optimizer="sum", init="zeros")
        for _ in range(2):
            client.push_sparse_gradient("items", keys, torch.ones(100, 1)).result()
            tool("save", "ck", **here)
        client.push_sparse_gradient("items", keys, torch.ones(100, 1)).result()
        os.kill(dead := cluster.pids[1], signal.SIGKILL)
        wait_until(lambda: dead not in cluster.pids, "the restart")
        assert "has not grown from" in tool("save", "ck", "--timeout", 60, status=2, **here)
        tool("load", "ck", **here)
        assert peek(client, "items", keys).unique().tolist() == [2]
        tool("save", "ck", **here)

        tool("clear", "--all", **here)
        assert "--overwrite" in tool("save", "ck", status=2, **here)
        tool("save", "ck", "--overwrite", **here)

        (tmp_path / "mine.safetensors").write_text("mine")
        assert "exists already" in tool("export", "items", "mine.safetensors", status=2, **here)
        assert (tmp_path / "mine.safetensors").read_text() == "mine"


def test_rows_that_were_set_outlast_shrinks(client, name):
    client.create_sparse_table(name, dim=2)
    client.push_sparse_param(name, np.arange(50), torch.ones(50, 2))
    assert [client.shrink(name).result() for _ in range(30)] == [0] * 30
    assert peek(client, name, np.arange(50)).all()
