"""One machine's trouble does not end the job, and `status` tells of it."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.system.harness import PACELINE, Results, Run, paceline, wait_until, write_job
from tests.system.test_by_hand import SERVICES


@pytest.mark.parametrize("trainers", [1, 2])
def test_a_failed_allocation_is_the_death_of_its_trainer(tmp_path, reference, trainers):
    job = write_job(tmp_path, model={"recipe": "recipes.py:Starved", "marker": f"{tmp_path}/failed"})
    paceline("run", job, f"replicas.trainer={trainers}")
    assert (tmp_path / "failed").exists()
    Results(tmp_path / "run").assert_equals(reference)


def test_a_failure_in_the_data_leaves_a_checkpoint_of_the_last_step(tmp_path):
    data = {"path": "a.jsonl", "shuffle": False, "on_bad_record": "stop"}
    job = write_job(tmp_path, 500, data=data, train={"checkpoint_every": 1000})
    (tmp_path / "a.jsonl").write_text('{"text": "the quick brown fox jumps over a lazy dog"}\n' * 900 + "{\n")
    assert "line 901" in paceline("run", job, status=2)
    results = Results(tmp_path / "run")
    assert results.checkpoints == [len(results.metrics)] != [0]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_with_no_launcher_a_lost_shard_is_named_and_not_awaited_for_ever(
    tmp_path, access, start_service, monkeypatch, fate
):
    for name, value in access.environment().items():
        monkeypatch.setenv(name, value)
    job = write_job(tmp_path, 100_000, launch={"patience_seconds": 8})
    processes = {service: start_service(service, job) for service in SERVICES}
    results = Results(tmp_path / "run")
    wait_until(lambda: len(results.metrics) > 2, "some steps")
    processes["params"].send_signal(fate)

    def status_while_waiting():
        status = json.loads(paceline("status", results.out, "--json"))
        return status if status.get("waiting_for") or status["state"] != "running" else None

    status = wait_until(status_while_waiting, "the news", seconds=60)
    assert (status["waiting_for"][:15], status["bottleneck"]) == ("a shard: params", None)
    assert processes["coordinator"].wait(120) == 1
    assert "launch.patience_seconds" in results.summary["error"]


def test_a_run_that_fills_its_disk_is_shown_as_failed(job):
    own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    (disk := job.parent / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=1m tmpfs {disk}"
    if not shutil.which("unshare") or subprocess.run([*own_mounts, mount]).returncode:
        pytest.skip("this user cannot mount a small disk")
    command = " ".join(PACELINE)
    run = f"{command} run {job} out={disk}/run train.steps=100000 train.checkpoint_every=100000"
    fill = f"until test -s {disk}/run/metrics.jsonl; do sleep 0.1; done; cat /dev/zero > {disk}/rest"
    script = f"{mount}; {run} >&2 & {fill}; wait; {command} status {disk}/run"
    said = subprocess.run([*own_mounts, script], capture_output=True, text=True, timeout=180).stdout
    assert said.startswith("failed at step")
    assert "No space left" in said


def test_a_kill_during_the_export_leaves_no_temporary_folder(tmp_path):
    marker = tmp_path / "exporting"
    job = write_job(tmp_path, 1, model={"recipe": "recipes.py:SlowExport", "marker": str(marker)})
    with Run(job) as run:
        folder = Path(run.until(lambda: marker.exists() and marker.read_text(), "the export"))
        assert folder.exists()
        run.process.kill()
        wait_until(lambda: not folder.exists(), "the folder to go", seconds=20)
