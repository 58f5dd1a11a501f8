"""`replay`, `fork`, `verify`, and skipping a bad batch."""

import json
import math
import re
import shlex
from pathlib import Path

import pytest

from tests.recipes.samples import write_clicks
from tests.system.harness import Results, paceline, write_job


def replay(run, step):
    return json.loads(paceline("replay", run, "--step", step, "--json").splitlines()[-1])["batches"]


def assert_has_the_steps_loss(batches, line):
    total = math.fsum(each["loss"] * each["weight"] for each in batches)
    assert total / sum(each["weight"] for each in batches) == line["loss"]


@pytest.mark.parametrize("step", [1, 14])
def test_replay_shows_a_steps_batches_and_their_records(reference, step):
    batches = replay(reference.out, step)
    assert [each["number"] for each in batches] == list(range(3 * step - 3, 3 * step))
    assert_has_the_steps_loss(batches, reference.metrics[step - 1])
    for batch in batches:
        assert batch["gradient_norm"] > 0 and len(batch["records"]) >= 3
        for record in batch["records"]:
            assert Path(record["file"]).read_text().splitlines()[record["line"] - 1] == record["text"]


def test_replay_and_verify_with_sparse_tables(tmp_path):
    write_clicks(tmp_path / "clicks.csv", 600)
    paceline("init", "ctr", "--folder", tmp_path)
    paceline(
        "run", tmp_path / "job.toml", "data.path=clicks.csv", "data.batch_size=8", "train.steps=5", "out=run"
    )
    run = Results(tmp_path / "run")
    assert_has_the_steps_loss(batches := replay(run.out, 3), run.metrics[2])
    assert [len(each["records"]) for each in batches] == [8] * len(batches)
    assert "steps 1 to 5 agree" in paceline("verify", run.out)


def test_verify_names_the_first_step_that_differs(half):
    run = half / "run"
    (half / "recipes.py").write_text("The run has its own copy.")
    assert "steps 21 to 30 agree, bit for bit, in their figures and weights" in paceline("verify", run)
    assert "steps 1 to 30 agree" in paceline("verify", run, "--all")
    lines = Results(run).metrics
    lines[12]["gradient_norm"] *= 1 + 1e-15
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    assert "step 13 differs: gradient_norm" in paceline("verify", run, "--from", 12, "--to", 15, status=1)


def test_a_fork_equals_its_parent_up_to_its_step(reference, tmp_path):
    def fork(name, *settings, **options):
        return paceline("fork", reference.out, "--step", 14, "--out", tmp_path / name, *settings, **options)

    fork("same")
    (same := Results(tmp_path / "same")).assert_equals(reference)
    assert (same.summary["parent"], same.checkpoints[-1]) == ({"run": reference.out, "step": 14}, 14)
    fork("slower", "optimizer.lr=0.001", "train.steps=20", "train.skip_batches=[50]")
    slower = Results(tmp_path / "slower")
    assert slower.metrics[:14] == reference.metrics[:14] and slower.summary["skipped_batches"] == [50]
    assert slower.metrics[14]["loss"] == reference.metrics[14]["loss"]
    assert slower.metrics[14]["lr"] == pytest.approx(reference.metrics[14]["lr"] / 10)
    assert "steps 15 to 20 agree" in paceline("verify", slower.out, "--all")
    assert "cannot change seed" in fork("other", "seed=1", status=2)
    assert "past batch 3" in fork("other", "train.skip_batches=[3]", status=2)
    assert "not empty" in fork("same", status=2)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(("poison", "mode"), [("nan", "sync"), ("nan-gradient", "allreduce")])
def test_a_failed_job_names_its_batch_and_the_way_past(tmp_path, poison, mode):
    model = {"recipe": "recipes.py:Poisoned", "poison": poison}
    job = write_job(tmp_path, None, model=model, train={"epochs": 1, "mode": mode}, replicas={"trainer": 2})
    with (tmp_path / "train-1.txt").open("a") as file:
        file.write("\n\nwith a ~ in it")
    output = paceline("run", job, status=1)
    assert re.search(r"train-1.txt, line 161: 'with a ~ in it'", output)
    shown = paceline(*shlex.split(re.search(r"`paceline (replay .*?)`", output)[1]))
    assert shown.count("gradient norm not finite") == 1 and "with a ~ in it" in shown
    paceline("run", job, re.search(r"'(train.skip_batches=.*?)'", output)[1])
    run = Results(tmp_path / "run")
    paceline("run", job, "out=by-itself", "train.skip_non_finite=1")
    (by_itself := Results(tmp_path / "by-itself")).assert_equals(run)
    assert by_itself.summary["skipped_batches"] == run.summary["skipped_batches"] != []
    assert "is past batch" in paceline("run", job, "train.epochs=2", status=2)
    assert "not finite" in paceline(
        "run", job, "out=by-itself", "train.skip_non_finite=1", "train.epochs=2", status=1
    ).replace("is nan", "not finite")
