"""A real MLflow server, and Weights & Biases in its offline mode."""

import json
import os
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import urlopen

from paceline.checkpoint.run_folder import RunFolder
from paceline.dashboard.trackers.following import TrackerFeed
from tests.ports import free_port
from tests.system.harness import Run, paceline, wait_until, write_job


def ask(url, route):
    with suppress(OSError), urlopen(f"{url}/api/2.0/mlflow/{route}", timeout=30) as reply:
        return json.load(reply)


@contextmanager
def mlflow_server(folder, port):
    """The app of `mlflow server`, without its four workers."""
    store = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder),
    }
    command = [sys.executable, "-m", "flask", "--app=mlflow.server:app", "run", f"--port={port}"]
    server = subprocess.Popen(
        command, env=os.environ | store | {"MLFLOW_DISABLE_TELEMETRY": "true"}, cwd=folder
    )
    try:
        wait_until(lambda: ask(f"http://127.0.0.1:{port}", "experiments/get?experiment_id=0"), "MLflow")
        yield
    finally:
        server.kill()
        server.wait()


def mlflow_losses(url):
    """Of each run of the experiment."""
    from mlflow import MlflowClient

    client = MlflowClient(url)
    runs = client.search_runs([client.get_experiment_by_name("trials").experiment_id])
    return [
        (
            run.info.status,
            sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss")),
        )
        for run in runs
    ]


def wandb_losses(file):
    """Its file has a header of 7 bytes, and then LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            history, pending = Record.FromString(pending).history, b""
            line = {
                each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in history.item
            }
            if line:
                yield line["_step"], line["loss"]


def test_each_step_arrives_once_through_kills_resumes_and_an_outage(tmp_path, faults, monkeypatch):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    for name, value in {
        "MLFLOW_TRACKING_URI": url,
        "WANDB_MODE": "offline",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, value)
    job = write_job(tmp_path, watch={"mlflow": "trials", "wandb": "trials"})
    assert "mlflow lacks the last steps" in paceline("run", job, "train.steps=5")

    with mlflow_server(tmp_path, port):
        assert "mlflow has the steps" in paceline("track", tmp_path / "run")
        faults.at("mid_step", 18, "SIGKILL", "params")
        faults.at("mid_step", 25, "SIGKILL", "coordinator")
        faults.hold(17)
        with Run(job, env=faults.env) as run:
            run.until(lambda: len(mlflow_losses(url)[0][1]) == 16, "MLflow had the steps so far")
            faults.hold(None)
            faults.play(run)
            run.finish()
        losses = [(line["step"], line["loss"]) for line in run.metrics]
        assert mlflow_losses(url) == [("FINISHED", losses)]
    assert [list(wandb_losses(file)) for file in tmp_path.glob("run/wandb/offline-run-*/*.wandb")] == [losses]


def test_a_run_gets_an_id_although_its_first_writer_was_killed(tmp_path, reference):
    shutil.copytree(reference.out, tmp_path / "run")
    (tmp_path / "run/trackers.json").touch()
    one, other = (TrackerFeed(RunFolder(str(tmp_path / "run")), name, "") for name in ("wandb", "mlflow"))
    assert one._describe() == other._describe()
    assert json.loads((tmp_path / "run/trackers.json").read_text())["id"]
