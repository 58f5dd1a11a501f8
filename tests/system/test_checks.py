"""Admission and audits, on real processes that compute otherwise."""

import json
import os
from pathlib import Path

import pytest
import torch

from tests.system.harness import Results, Run, paceline, write_job


def test_a_recipe_that_does_not_repeat_is_refused_unless_it_need_not(tmp_path):
    job = write_job(tmp_path, 4, model={"recipe": "recipes.py:Counter"})
    output = paceline("run", job, status=2)
    assert "computes the same batch again" in output and "a counter" in output
    paceline("run", job, "train.deterministic=false", "replicas.trainer=2")
    run = Results(tmp_path / "run")
    assert (run.summary["batches"], run.summary["audited_batches"]) == (12, 0)
    assert "cannot be made again" in paceline("verify", run.out, status=2)


@pytest.mark.parametrize("mode", ["sync", "allreduce"])
def test_a_trainer_that_differs_is_left_out_and_if_all_do_one_flag_accepts_them(tmp_path, reference, mode):
    job = write_job(tmp_path, model={"recipe": "recipes.py:Elsewhere"}, train={"mode": mode})
    paceline("run", job, "train.steps=10")
    output = paceline("run", job, "replicas.trainer=2", env=os.environ | {"ELSEWHERE": "1"})
    assert "is left out: it gets other bits for the known batch" in output
    (run := Results(tmp_path / "run")).assert_equals(reference)

    elsewhere = {"env": os.environ | {"ELSEWHERE": "all"}}
    assert "train.accept_new_arithmetic=true" in paceline("run", job, "train.steps=42", status=1, **elsewhere)
    paceline("run", job, "train.steps=42", "train.accept_new_arithmetic=true", **elsewhere)
    assert [each["after_step"] for each in run.summary["arithmetic_changes"]] == [40]
    assert "no trainer is left" in paceline("run", f"{run.out}/job.toml", "train.steps=44", status=1)


@pytest.mark.cold
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="it needs vector instructions"
)
def test_members_match_a_run_that_began_on_a_lesser_processor(job):
    lesser = {"env": os.environ | {"ATEN_CPU_CAPABILITY": "default"}}
    paceline("run", job, "train.steps=8", "out=lesser", **lesser)
    paceline("run", job, "train.steps=4", **lesser)
    paceline("run", job, "train.steps=8")
    run = Results(job.parent / "run")
    assert (
        "starting again with ATEN_CPU_CAPABILITY=default" in Path(run.out, "logs/trainer-0.log").read_text()
    )
    assert run.summary["weights_sha256"] == Results(job.parent / "lesser").summary["weights_sha256"]


@pytest.mark.parametrize(
    ("settings", "trainers", "factor"),
    [
        (["train.audit=0.2"], 3, ""),
        ([], 2, ""),
        (["train.mode=allreduce", "train.audit=0.2"], 2, ""),
        (["train.mode=allreduce"], 3, "nan"),
        (["train.mode=allreduce", "train.parallel=fsdp", "train.audit=0.2"], 3, ""),
    ],
    ids=["a third decides", "before the run ends", "the known batch decides", "not finite", "fsdp"],
)
def test_a_trainer_that_starts_to_compute_wrongly_changes_no_bit(
    tmp_path, faults, reference, settings, trainers, factor
):
    job = write_job(tmp_path, model={"recipe": "recipes.py:Fallible"}, train={"keep_checkpoints": 1})
    faults.hold(16)
    with Run(job, *settings, f"replicas.trainer={trainers}", env=faults.env) as run:
        run.until_step(15)
        run.until_ready("trainer", trainers)
        wrong = run.members("trainer")[-1]
        (tmp_path / f"wrong-{wrong.pid}").write_text(factor)
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert f"{wrong.id} on {wrong.host} computed batch" in run.output
    assert [each["member"] for each in run.summary["disagreements"]] == [wrong.id]
    overview = json.loads(Path(run.out, "overview.json").read_text())
    assert overview["audited_batches"] == run.summary["audited_batches"] > 0 and overview["disagreements"]
