"""The `paceline` command as a new user meets it."""

import json
import os
import pty
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.system.harness import PACELINE, Results, paceline, running, wait_until, write_text
from tests.warm.starts import COLD

ROOT = Path(__file__).parents[2]
COMMANDS = ["launcher", "loader", "tokenizer", "params", "trainer", "coordinator"]


def test_the_demo_learns_and_transformers_loads_its_model(tmp_path):
    cold = os.environ | {COLD: "1"}
    shorter = ("train.steps=20", "optimizer.warmup_steps=5", "data.batch_size=2")
    said = paceline("demo", *shorter, cwd=tmp_path, env=cold)
    results = Results(tmp_path / "runs/demo")
    assert results.metrics[-1]["loss"] < results.metrics[0]["loss"] - 2
    assert re.search(r"step 20/20  loss [\d.]+  [\d,]+ tokens/s  0:00 left  validation loss", said)
    assert "A sample:\n\nThe class" in said

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, info = AutoModelForCausalLM.from_pretrained(f"{results.out}/model", output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(f"{results.out}/model")
    assert not any(info.values())
    inputs = tokenizer("The é", return_tensors="pt", add_special_tokens=False)
    assert inputs["input_ids"].tolist() == [list("The é".encode())]
    greedy = tokenizer.decode(model.generate(**inputs, max_new_tokens=5, do_sample=False)[0])
    assert (
        paceline("sample", results.out, "--prompt", "The é", "--length=5", "--temperature=0") == f"{greedy}\n"
    )


@pytest.mark.parametrize("kind", ["lm", "custom"])
def test_init_writes_a_job_that_runs(tmp_path, kind):
    paceline("init", kind, cwd=tmp_path)
    assert "exists already" in paceline("init", kind, cwd=tmp_path, status=2)
    write_text(tmp_path / "train.txt", 200, 0)
    assert "finished 2 steps" in paceline(
        "run", "job.toml", "train.steps=2", "replicas.trainer=1", cwd=tmp_path
    )


def test_a_terminal_gets_one_live_line(job):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    live_line = rb"\r\x1b\[2K\x1b\[1mstep \d+/9999  loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left"
    shown = b""
    with running([*PACELINE, "run", job, "train.steps=9999"], stdout=theirs, env=environment) as process:
        os.close(theirs)
        while not re.search(live_line, shown):
            shown += os.read(ours, 65536)
        process.terminate()
        while b"stopped at step" not in shown:
            shown += os.read(ours, 65536)
        assert process.wait(60) == 143
    os.close(ours)


def test_a_detached_run_with_status_logs_and_bus(job, faults, reference):
    out = job.parent / "run"
    faults.hold(5)
    said = paceline(
        "run", job, "--detach", "replicas.trainer=2", "train.batches_per_step=1", env=os.environ | faults.env
    )
    try:
        status = wait_until(
            lambda: (s := json.loads(paceline("status", out, "--json")))["step"] == 4 and s, "step 4"
        )
        assert (status["state"], status["dashboard"][:17]) == ("running", "http://127.0.0.1:")
        services = sorted(member["service"] for member in status["members"])
        assert services == ["coordinator", "loader", "params", "redis", "tokenizer", "trainer", "trainer"]
        assert all(member.keys() >= {"id", "host", "pid"} for member in status["members"])
        assert "1 of the 2 trainers are spares" in paceline("logs", out, "--service", "launcher")
        assert (
            json.loads(paceline("bus", "tail", "members", "--run", out, "--count=1"))["type"] == "Heartbeat"
        )
        assert_no_secret_shows(out, status["members"])
        with running([*PACELINE, "logs", out, "-f"], stdout=subprocess.PIPE, text=True) as follower:
            faults.hold(None)
            assert "checkpoint of step 40 committed" in follower.communicate(timeout=120)[0]
    finally:
        paceline("stop", out)
    assert "running as process" in said
    assert paceline("status", out).startswith("succeeded at step 40")


def assert_no_secret_shows(out, members):
    import psutil

    from paceline.checkpoint.launch_record import live_launch

    access = live_launch(Results(out).folder).access()
    processes = [psutil.Process(member["pid"]) for member in members]
    visible = [" ".join(process.cmdline()).encode() for process in processes]
    visible += [path.read_bytes() for path in out.glob("**/[!.]*.*") if path.is_file()]
    for secret in (access.secret, re.search(r":(\w+)@", access.redis_url)[1]):
        assert not any(secret.encode() in text for text in visible)
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}


def test_export_from_a_kept_checkpoint(reference, tmp_path):
    paceline("export", reference.out, "--step=30", "--to", tmp_path / "30")
    early, last = (
        load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "30", f"{reference.out}/model")
    )
    assert (early["norm.num_batches_tracked"], last["norm.num_batches_tracked"]) == (30, 40)
    assert torch.equal(early["head.weight"], early["embedding.weight"])
    assert "it has [40, 30, 20, 10]" in paceline("export", reference.out, "--step=5", status=2)


def test_a_dry_run_starts_nothing(job):
    said = paceline("run", job, "--dry-run")
    assert "trainer=1" in said
    assert "Model with 20,891 trained parameters" in said
    assert not (job.parent / "run").exists()


@pytest.mark.parametrize("command", ["status", "logs", "stop"])
def test_a_folder_that_is_no_run(tmp_path, command):
    assert "is not a run folder" in paceline(command, tmp_path, status=2)


@pytest.mark.parametrize("command", ["status", "sample"])
def test_a_job_file_in_place_of_its_run(job, command):
    assert f"that job's `out`, which is {job.parent / 'run'}" in paceline(command, job, status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_no_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"paceline_{command}", "--help"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0
    assert "Usage" in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


_INTERRUPT_AN_IMPORT = """
import runpy, signal, sys, time

class Finalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(name, *_):
        if name == module:
            Finalizer()
            time.sleep(600)

module = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder)
runpy.run_module("paceline_launcher", run_name="__main__")
"""


@pytest.mark.parametrize(("module", "status"), [("cyclopts", -2), ("paceline_launcher.commands.init", 130)])
def test_ctrl_c_during_an_import_ends_the_command_quietly(tmp_path, module, status):
    command = [sys.executable, "-c", _INTERRUPT_AN_IMPORT, module, "init"]
    result = subprocess.run(command, capture_output=True, cwd=tmp_path, timeout=120)
    assert (result.returncode, result.stderr) == (status, b"")


def test_the_wheel_holds_every_source_file_and_command(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        commands = wheel.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    sources = {
        str(path.relative_to(ROOT / top))
        for top in ("shared", "services")
        for path in (ROOT / top).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert sources <= names
    assert all(f"= paceline_{command}.__main__:main" in commands for command in COMMANDS)
