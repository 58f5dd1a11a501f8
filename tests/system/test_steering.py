"""Schedules, the best step, the moving average and warm starts, each through the real command."""

import json
import math
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import paceline as api
from tests.system.harness import Results, Run, paceline, write_job

NO_DECAY = {"schedule": None, "decay_steps": None, "min_lr_ratio": None, "warmup_steps": None}


def finished(job, *overrides, out="run"):
    paceline("run", job, *overrides, f"out={out}")
    return Results(job.parent / out)


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def test_a_fork_starts_the_decay_and_repeats_no_data(tmp_path):
    parent = finished(write_job(tmp_path, 30, optimizer=NO_DECAY | {"schedule": "wsd"}))
    assert [line["lr_factor"] for line in parent.metrics] == pytest.approx(
        [1] * 25 + [n / 6 for n in (5, 4, 3, 2, 1)]
    )
    paceline("fork", parent.out, "--step=12", f"--out={tmp_path / 'fork'}", "train.steps=16")
    fork = Results(tmp_path / "fork")
    assert [line["lr_factor"] for line in fork.metrics] == [1] * 13 + [0.75, 0.5, 0.25]
    assert [line["tokens"] for line in fork.metrics] == [line["tokens"] for line in parent.metrics[:16]]
    assert "use `paceline fork`" in paceline("run", tmp_path / "job.toml", "train.steps=50", status=2)


def test_an_own_schedule_is_told_the_steps_of_the_epochs(tmp_path):
    (tmp_path / "rates.py").write_text("def fall(step, total):\n    return 1 - step / total\n")
    job = write_job(tmp_path, None, optimizer=NO_DECAY | {"schedule": "rates.py:fall"}, train={"epochs": 2})
    lines = finished(job, "train.mode=allreduce").metrics
    assert [line["lr_factor"] for line in lines] == [1 - line["step"] / len(lines) for line in lines]


def test_a_fork_takes_up_changes_and_drops_a_schedule_from_the_current_folder(tmp_path, reference):
    (tmp_path / "rates.py").write_text("def half(step, total):\n    return 0.5\n")
    settings = ["train.steps=12", "optimizer.schedule=rates.py:half"]
    command = ["fork", reference.out, "--step=10", "--out=fork", *settings]
    assert "error: the fork's job: optimizer: " in paceline(*command, cwd=tmp_path, status=2)
    paceline(*command, "optimizer.min_lr_ratio=0", cwd=tmp_path)
    assert [line["lr_factor"] for line in Results(tmp_path / "fork").metrics[10:]] == [0.5, 0.5]

    def last_factor_of_a_fork(out, schedule):
        paceline("fork", "fork", "--step=12", f"--out={out}", "train.steps=13", schedule, cwd=tmp_path)
        return Results(tmp_path / out).metrics[-1]["lr_factor"]

    (tmp_path / "rates.py").write_text("def half(step, total):\n    return 0.25\n")
    assert last_factor_of_a_fork("changed", settings[1]) == 0.25
    assert last_factor_of_a_fork("dropped", "optimizer.schedule=linear") == pytest.approx(1 / 8)
    (tmp_path / "recipes.py").write_text("def half(step, total):\n    return 1\n")
    clash = ["fork", "fork", "--step=12", "--out=clash", "optimizer.schedule=recipes.py:half"]
    assert "put the schedule into a new file" in paceline(*clash, cwd=tmp_path, status=2)


def test_the_best_step_is_kept_and_exported_and_ends_the_run(tmp_path, faults):
    train = {"validate_every": 3, "keep_best": "distance", "best_is": "lowest", "patience": 2}
    job = write_job(tmp_path, model={"recipe": "recipes.py:Steered"}, data={"test": "test.txt"}, train=train)
    shutil.copy(tmp_path / "valid.txt", tmp_path / "test.txt")
    calm = finished(job, "train.keep_checkpoints=1", out="calm")
    assert (calm.summary["best_step"], calm.summary["steps"], calm.checkpoints) == (9, 15, [15, 9])
    assert calm.summary["validation"]["distance"] == calm.summary["test"]["distance"] == 1
    assert [line["seen_step"] for line in calm.metrics] == pytest.approx(range(1, 16))
    assert api.Run(calm.out).status().validation == calm.summary["validation"]
    exported = paceline("export", calm.out, "--step=9").strip()
    assert (
        Path(exported, "model.safetensors").read_bytes()
        == Path(calm.out, "model/model.safetensors").read_bytes()
    )

    faults.at("before_commit", 6, "SIGKILL")
    faults.at("mid_step", 10, "SIGKILL", "params")
    faults.hold(13)
    with Run(job, env=faults.env) as rough:
        faults.play(rough)
        rough.until(
            lambda: (api.Run(rough.out).status().validation or {}).get("distance") == 2, "step 12's figures"
        )
        rough.process.send_signal(signal.SIGTERM)
        faults.hold(None)
        rough.finish(128 + signal.SIGTERM)
    assert paceline("export", rough.out).strip().endswith("step-9")
    finished(job, "train.mode=allreduce").assert_equals(calm)


def test_the_moving_average_is_validated_and_exported_in_every_mode(tmp_path):
    job = write_job(tmp_path, 4, train={"checkpoint_every": 1})
    plain, averaged = finished(job), finished(job, "train.ema_decay=0.5", "replicas.params=2", out="sync")
    assert [line["loss"] for line in averaged.metrics] == [line["loss"] for line in plain.metrics]
    steps = [weights(paceline("export", plain.out, f"--step={step}").strip()) for step in (1, 2, 3, 4)]
    expected = sum(2**at * each["mix.weight"] for at, each in enumerate(steps)) / 15
    torch.testing.assert_close(weights(f"{averaged.out}/model")["mix.weight"], expected)
    assert averaged.summary["validation"] != plain.summary["validation"]
    assert (
        json.loads(paceline("eval", averaged.out, "--json"))["validation"] == averaged.summary["validation"]
    )
    for parallel in ("ddp", "fsdp"):
        settings = ["train.ema_decay=0.5", "train.mode=allreduce", f"train.parallel={parallel}"]
        finished(job, *settings, "train.steps=2", out=parallel)
        finished(job, *settings, "replicas.trainer=2", out=parallel)
        assert Results(tmp_path / parallel).summary["weights_sha256"] == averaged.summary["weights_sha256"]
        assert Results(tmp_path / parallel).summary["validation"] == averaged.summary["validation"]


@pytest.mark.parametrize(
    ("start", "mode"), [("model", "sync"), ("model", "allreduce"), ("checkpoint", "sync")]
)
def test_init_from_takes_a_checkpoint_or_a_model(reference, tmp_path, start, mode):
    checkpoint = reference.folder.checkpoints.url(reference.folder.choose_checkpoint(40))
    source = (
        checkpoint if start == "checkpoint" else shutil.copytree(f"{reference.out}/model", tmp_path / "model")
    )
    run = finished(
        write_job(tmp_path, 1, optimizer={"lr": 0.0}, train={"init_from": str(source), "mode": mode})
    )
    before, after = weights(f"{reference.out}/model"), weights(f"{run.out}/model")
    assert [name for name in before if not before[name].equal(after[name]) and "norm" not in name] == []
    assert math.isfinite(run.summary["loss"])


def test_a_sweep_resumes_and_goes_past_a_failure(job):
    settings = ["optimizer.betas=[0.9,0.99],[0.9,2]", "train.steps=2"]
    table = paceline("sweep", job, *settings, status=2).splitlines()[-3:]
    assert [line.split()[:3] for line in table[1:]] == [
        ["[0.9,0.99]", "succeeded", "2"],
        ["[0.9,2]", "failed", "0"],
    ]
    assert table[0].endswith("validation loss")
    written = {file: file.stat().st_mtime_ns for file in job.parent.glob("run/*/model/*")}
    assert paceline("sweep", job, *settings, status=2).splitlines()[-3:] == table
    assert written and written == {file: file.stat().st_mtime_ns for file in written}
