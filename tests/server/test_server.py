"""The server beside a finished run, and beside a job on a stream whose processes are killed."""

import json
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import redis
import torch
from safetensors.numpy import load_file

import paceline as api
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.store import CheckpointId
from paceline.dashboard.run_view import RunView
from paceline_server.versions import UpdatePlan, Version, plan_update
from tests.server.harness import rows_of, send, serving
from tests.system.conftest import shared_run
from tests.system.harness import Results, Run, paceline, wait_until
from tests.system.test_sparse_tables import write_job

COLUMNS = {
    "label": "clicked",
    "categorical": ["user", "item"],
    "multi_valued": ["tags"],
    "numeric": ["price"],
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return shared_run(tmp_path_factory, "served", write_job)


def printed(*arguments, **options):
    return [float(line) for line in paceline("predict", *arguments, **options).split()]


def shown_servers(out):
    return {each["url"]: each["step"] for each in RunView(RunFolder(str(out))).overview()["servers"]}


def test_every_way_to_predict_gives_the_same_digits(finished, tmp_path):
    rows = rows_of(file := Path(finished.out).with_name("valid.csv"))
    expected = printed(finished.out, file)
    assert len(set(expected)) > 400
    assert printed(finished.out, "-", input=file.read_text()) == expected
    assert (
        printed(finished.out, input="".join(json.dumps(each) + "\n" for each in rows[7:10])) == expected[7:10]
    )
    state, trained = torch.get_rng_state(), api.load_model(finished.out)
    assert (trained.step, trained.predict(rows[3:])) == (40, expected[3:])
    assert torch.get_rng_state().equal(state) and not torch.are_deterministic_algorithms_enabled()

    with (
        serving(shutil.copytree(f"{finished.out}/model", tmp_path / "elsewhere")) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        server.until_step(40)
        answers = pool.map(server.predict, ([row] for row in rows))
        assert list(answers) == [{"step": 40, "predictions": [each]} for each in expected]
        assert server.ask("predict", b"{}", Host="attacker.example")[0] == 403
        server.process.terminate()
        assert server.process.wait() == 0
    assert not list((tmp_path / "elsewhere").rglob("servers"))


def test_bad_requests_get_their_cause(finished):
    row, allowed = rows_of(Path(finished.out).with_name("valid.csv"))[0], {"Authorization": "Bearer sesame"}
    mistakes = [
        (b"{records", 400, "not JSON"),
        (b'{"records": []}', 400, "no list of records"),
        (json.dumps({"records": [row, 5]}).encode(), 400, "record 1: the record is int"),
        (json.dumps({"records": [{"user": 1}]}).encode(), 400, "has no column 'price'"),
        (json.dumps({"records": [row | {"price": "$5"}]}).encode(), 400, "not a number"),
        (json.dumps({"records": [row] * 5000}).encode(), 413, "at most 4,096 records"),
    ]
    with serving(finished.out, PACELINE_TOKEN="sesame") as server:
        server.until_step(40)
        assert server.ask("predict", b"{}", Authorization="Bearer open")[0] == 401
        for body, status, cause in mistakes:
            answer = server.ask("predict", body, **allowed)
            assert answer[0] == status and cause in answer[1], answer
        assert server.ask("predict", b"", **allowed, **{"Content-Length": str(1 << 30)})[0] == 413
        assert server.predict([row | {"price": None, "tags": ["a", "b"]}], **allowed)["step"] == 40
        assert 'paceline_requests_total{status="400"} 5.0' in server.ask("metrics")[1]
        wait_until(lambda: shown_servers(finished.out) == {server.url: 40}, "the dashboard had it")
        (record,) = Path(finished.out, "servers").glob("*.json")
        assert "sesame" not in record.read_text()
        server.process.terminate()
        assert server.process.wait() == 0 and not shown_servers(finished.out)
    command = [sys.executable, "-m", "paceline_server", "serve", finished.out, "--http=0.0.0.0:0"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 2 and "set PACELINE_TOKEN" in refused.stderr


def test_a_client_loads_a_runs_tables_and_an_export_names_their_rows(finished, tmp_path):
    paceline("export", finished.out, "--values", f"--to={tmp_path}")
    table = load_file(tmp_path / "tables/features.safetensors")
    named = map(json.loads, (tmp_path / "tables/features.values.jsonl").read_text().splitlines())
    assert [api.key(each["column"], each["value"]) for each in named] == table["keys"].tolist()
    with api.LocalCluster(params=2) as cluster, api.ParamClient(cluster.url) as client:
        client.load(finished.out).result()
        assert np.array_equal(
            client.pull_sparse("features", table["keys"], training=False).result(), table["weights"]
        )


def test_a_stream_is_learnt_once_and_served_through_kills(tmp_path, redis_url):
    client, name = redis.Redis.from_url(redis_url), secrets.token_hex(4)
    data = {
        "kind": "table",
        **COLUMNS,
        "batch_size": 16,
        "stream": name,
        "stream_url": redis_url,
        "stream_delay": 0.1,
    }
    train = {"batches_per_step": 3, "threads": 1, "delta_seconds": 0.05}
    job = write_job(tmp_path, data=data, train=train, replicas={"trainer": 1, "params": 2})
    rows, probes, answers, done = (
        rows_of(tmp_path / "train.csv"),
        rows_of(tmp_path / "valid.csv")[:70],
        defaultdict(set),
        threading.Event(),
    )

    def learn(stop):
        send(client, name, rows[client.xlen(name) : stop])
        run.until(lambda: run.metrics and run.metrics[-1]["records"] == stop, f"record {stop}")
        server.until_step(len(run.metrics))

    def keep_asking():
        while not done.wait(0.01):
            answer = server.predict(probes)
            answers[answer["step"]].add(tuple(answer["predictions"]))

    with Run(job) as run, ThreadPoolExecutor(1) as pool:
        run.until(lambda: "waiting for the first records" in run.output, "it waited")
        with serving(run.out) as server:
            learn(2)
            asking = pool.submit(keep_asking)
            try:
                for number, service in enumerate(("loader", "coordinator", "params", "redis", "trainer"), 1):
                    learn(500 * number)
                    psutil.Process(run.members(service)[0].pid).kill()
                learn(2605)
                run.process.send_signal(signal.SIGTERM)
                run.finish(128 + signal.SIGTERM)
                last = server.predict(probes)
                wait_until(
                    lambda: shown_servers(run.out) == {server.url: last["step"]}, "its record followed"
                )
            finally:
                done.set()
            asking.result()
    assert last == {"step": len(run.metrics), "predictions": api.load_model(run.out).predict(probes)}
    assert {len(each) for each in answers.values()} == {1}
    assert (run.metrics[0]["batches"], run.checkpoints[0], run.summary["skipped_records"]) == (
        2,
        len(run.metrics),
        0,
    )
    assert (
        all(0 <= line["seconds_behind"] < 200 for line in run.metrics) and 0.6 < run.metrics[-2]["auc"] <= 1
    )

    step = sorted(answers)[len(answers) // 2]
    password, url = urlsplit(redis_url).password, f"data.stream_url={redis_url}"
    assert not [
        each for each in Path(run.out).rglob("*") if each.is_file() and password.encode() in each.read_bytes()
    ]
    paceline("fork", run.out, "--step=0", f"--out={tmp_path / 'again'}", f"train.steps={step}", url)
    assert {tuple(api.load_model(tmp_path / "again").predict(probes))} == answers[step]
    paceline("verify", run.out, "--all", url)
    assert Results(tmp_path / "again").metrics[-1]["records"] == run.metrics[step - 1]["records"]


def test_routes():
    def version(step, generation=1):
        return Version(CheckpointId(step, generation), f"{step} of {generation}")

    def deltas(*chain):
        return {
            to.id: SimpleNamespace(version=to.digest, bases=[each.digest for each in bases])
            for to, *bases in chain
        }

    one, two, three, four, redone = version(1), version(2), version(3), version(4), version(2, generation=2)
    assert plan_update(None, one, deltas((two, one), (four, two, three)), waits=False) == UpdatePlan(
        one, [two.id, four.id]
    )
    assert plan_update(two, three, deltas((four, two, three)), waits=False) == UpdatePlan(None, [four.id])
    assert plan_update(two, three, {}, waits=True) == UpdatePlan(None, [])
    assert plan_update(two, three, {}, waits=False) == UpdatePlan(three, [])
    assert plan_update(two, one, deltas((two, one), (four, three)), waits=False) == UpdatePlan(
        None, [], refused=four.id
    )
    assert plan_update(four, one, deltas((two, one), (redone, one)), waits=True) == UpdatePlan(
        one, [redone.id]
    )
