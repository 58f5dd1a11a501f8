"""One script, in real processes: under `python`, torchrun and `paceline run`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.ports import free_port
from tests.scripts.harness import python
from tests.system.harness import DEADLINE_SECONDS, Results, Run, paceline

DECAYING = """
import torch, paceline
from .rates import FIRST

torch.manual_seed(0)
model, loader = torch.nn.Linear(3, 1), torch.utils.data.DataLoader(torch.randn(40, 3))
steps = paceline.Training(loader, batches_per_step=2, model=model, out="run").steps(epochs=1)
for step in steps:
    for batch in step:
        (loss := model(batch).square().mean()).backward()
        step.log(loss=loss)
    model.bias.data -= FIRST * (1 - step.number / steps.total) * model.bias.grad
"""


def copy_script(folder):
    return Path(shutil.copy(Path(__file__).with_name("eventful.py"), folder))


def calm_run(folder, *arguments):
    python(copy_script(folder), *arguments)
    return Results(folder / "calm")


@pytest.fixture
def script(tmp_path):
    return copy_script(tmp_path)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return calm_run(tmp_path_factory.mktemp("calm"))


@pytest.mark.cold
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_a_checkpoint_and_the_same_command_resumes(script, calm, number):
    options = {"env": os.environ | {"INTERRUPT": str(number.value)}, "start_new_session": True}
    command = [sys.executable, script, "workers"]
    stopped = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, **options)
    assert stopped.returncode == 128 + number, stopped.stderr
    run = Results(script.parent / "calm")
    assert (run.summary["state"], run.checkpoints) == ("stopped", [14])
    assert not (script.parent / "saved.txt").exists()
    assert "resuming from the checkpoint of step 14" in python(script, "workers")
    run.assert_equals(calm)


def test_a_run_moves_from_python_to_workers_unless_its_script_or_arguments_have_changed(script, calm):
    python(script, "a", env=os.environ | {"INTERRUPT": "2"}, start_new_session=True, status=130)
    assert 'arguments: ["a"] -> ["b"]' in python(script, "b", status=1)
    assert 'arguments: ["a"] -> ["--a"]' in paceline(
        "run", script, f"out={script.parent}/calm", "--", "--a", status=2
    )
    script.write_text(script.read_text() + "\n")
    assert "eventful.py has changed" in python(script, "a", status=1)
    shutil.copy(script.parent / "calm/pinned/code/eventful.py", script)
    output = paceline("run", script, "replicas.trainer=2", "watch.tensorboard=true", "--", "a")
    assert [output.count(text) for text in ("the script begins", "epoch 5 is over")] == [1, 1]
    (run := Results(script.parent / "calm")).assert_equals(calm)
    events = EventAccumulator(f"{run.out}/tensorboard").Reload()
    assert [each.step for each in events.Scalars("train/noise")] == list(range(15, 31))
    assert "finished already" in paceline("run", f"{run.out}/job.toml")
    assert "is the run of a script" in paceline("sample", run.out, status=2)


def test_under_torchrun(script, calm):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    port = free_port()
    done = subprocess.run(
        [*torchrun, f"--master-port={port}", script], capture_output=True, text=True, timeout=DEADLINE_SECONDS
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 5 is over") == 1
    Results(script.parent / "calm").assert_equals(calm)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_deaths_within_an_exchange_cost_no_step(script, calm, faults, transport):
    deaths = {4: "mid_collective", 11: "before_exchange_commit", 18: "in_main"}
    # Audits would repeat each step that overflows float16.
    with Run(script, "replicas.trainer=3", f"transport={transport}", "train.audit=0", env=faults.env) as run:
        for step, point in deaths.items():
            faults.hold(step + 3)
            faults.at(point, step, "SIGKILL")
            faults.play(run)
            run.until_step(step + 2)
            run.until_ready("trainer", 3)
        faults.hold(None)
        run.finish().assert_equals(calm)
    assert "resuming from" not in run.output and "starting from step 0" not in run.output
    assert sum(count > 8 for count in Counter(step for _, step in faults.computed()).values()) <= 3


def test_a_slow_main_stalls_nobody_and_another_finishes_its_work(script, calm):
    with Run(script, "replicas.trainer=2", env={"DAWDLE": "1", "DIE_AT_THE_END": "1"}) as run:
        run.finish().assert_equals(calm)
    assert run.summary["restarts"] == 1 and "silent" not in run.output
    assert float((script.parent / "saved.txt").read_text()) == calm.metrics[-1]["noise"]


def test_a_frozen_worker_is_left_out_and_starts_again(script, calm, faults):
    faults.at("in_main", 5, "SIGSTOP")
    faults.hold(12)
    with Run(script, "replicas.trainer=2", env=faults.env) as run:
        run.until_step(11)
        os.kill(faults.fired()[0][0], signal.SIGCONT)
        run.until_ready("trainer", 2)
        faults.hold(25)
        run.until(lambda: run.launch.restarts, "its restart")
        faults.hold(None)
        run.finish().assert_equals(calm)


def test_scale_stop_and_a_job_file(script, calm, faults):
    (job := script.with_name("job.toml")).write_text('script = "eventful.py"\n[replicas]\ntrainer = 1\n')
    faults.hold(7)
    with Run(job, env=faults.env) as run:
        run.until_step(6)
        assert "a script has no params service" in paceline("scale", run.out, "params=2", status=2)
        paceline("scale", run.out, "trainer=2")
        run.until_ready("trainer", 2)
        faults.hold(20)
        run.until_step(19)
        run.process.terminate()
        run.until(lambda: "stopping" in run.output, "the stop")
        faults.hold(None)
        run.finish(143)
    assert "2 trainers form the group" in run.output
    assert run.checkpoints[0] == run.summary["steps"] >= 20
    paceline("run", job, f"out={run.out}")
    run.assert_equals(calm)


def test_embeddings_are_kept_and_healed(script, tmp_path_factory, faults):
    calm = calm_run(tmp_path_factory.mktemp("embedding"), "embedding")
    faults.at("in_main", 5, "SIGKILL")
    faults.hold(10)
    with Run(script, "replicas.trainer=2", "--", "embedding", env=faults.env) as run:
        run.until_step(9)
        run.until_ready("trainer", 2)
        faults.hold(None)
        run.finish().assert_equals(calm)
    assert "from a peer" in Path(run.out, "logs/trainer-0.log").read_text()


def test_a_counter_that_is_not_registered_stops_the_job(script, faults):
    faults.hold(6)
    with Run(
        script, "train.checkpoint_every=5", "replicas.trainer=1", "--", "forgetful", env=faults.env
    ) as run:
        run.until_step(5)
        paceline("scale", run.out, "trainer=2")
        run.until_ready("trainer", 2)
        faults.hold(None)
        run.finish(1)
    assert "the workers differ in model" in run.output and "such as a counter" in run.output
    assert max(run.checkpoints) < 30


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        ("raise", 1, 'raise KeyError("in a batch")'),
        ("inner-break", 2, "has not run to its end"),
        ("main-evaluates", 2, "Every worker must run each loop"),
        ("unseeded", 2, "seed them first"),
    ],
)
def test_a_mistake_is_an_error_and_no_hang(script, mistake, status, words):
    out = script.parent / "run"
    assert words in paceline("run", script, f"out={out}", "replicas.trainer=2", "--", mistake, status=status)
    assert Results(out).summary["state"] == "failed"


@pytest.mark.parametrize("fault", ["wrong", "faulty"], ids=["in mid-run", "just before a break"])
def test_a_worker_that_starts_to_compute_wrongly_changes_no_bit(script, calm, faults, fault):
    faults.hold(13)
    with Run(
        script, "replicas.trainer=3", "train.audit=0.2", "train.checkpoint_every=5", env=faults.env
    ) as run:
        run.until_step(12)
        wrong = run.members("trainer")[0]
        script.with_name(f"{fault}-{wrong.pid}").touch()
        faults.hold(None)
        run.finish().assert_equals(calm)
    assert [each["member"] for each in run.summary["disagreements"]] == [wrong.id]


def test_replay_verify_and_fork(calm, tmp_path):
    saved = Path(calm.out).with_name("saved.txt").stat().st_mtime_ns
    batches = json.loads(paceline("replay", calm.out, "--step", 2, "--json").splitlines()[-1])["batches"]
    assert [(each["number"], len(each["records"])) for each in batches] == [
        (number, 7) for number in range(4, 8)
    ] * 2
    assert "steps 1 to 30 agree" in paceline("verify", calm.out)
    assert Path(calm.out).with_name("saved.txt").stat().st_mtime_ns == saved
    shutil.copytree(Path(calm.out).parent, tmp_path / "copy")
    paceline(
        "fork",
        tmp_path / "copy/calm",
        "--step",
        9,
        "--out",
        tmp_path / "fork",
        "train.skip_batches=[40,41,42]",
    )
    losses = [[line["loss"] for line in each.metrics] for each in (Results(tmp_path / "fork"), calm)]
    assert losses[0][:12] == losses[1][:12] and losses[0][12] != losses[1][12]


@pytest.mark.cold
def test_a_module_of_a_package_is_pinned_and_its_length_holds_when_steps_are_made_again(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "rates.py").write_text("FIRST = 0.1")
    (package / "train.py").write_text(DECAYING)
    command = [sys.executable, "-m", "package.train"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=DEADLINE_SECONDS)
    assert "steps 1 to 4 agree" in paceline("verify", tmp_path / "run", "--to", 4)
    (package / "rates.py").write_text("FIRST = 0.25")
    assert (
        "package/rates.py has changed"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    )
    assert "steps 1 to 4 agree" in paceline("verify", tmp_path / "run", "--to", 4)
    shutil.rmtree(package)
    assert "steps 1 to 4 agree" in paceline("verify", tmp_path / "run", "--to", 4)
