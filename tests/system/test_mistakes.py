"""A mistake ends the job once, with its cause and nothing left running."""

import math
import subprocess
import sys

import psutil
import pytest
import tomli_w

from tests.system.harness import Results, paceline, write_job, write_text


def run_to_failure(job, *overrides, status):
    """Every process of the job inherits the working folder, by which any that is left would be found."""
    said = paceline("run", job, *overrides, status=status, cwd=job.parent)
    left = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(job.parent)]
    assert not left
    assert status == 1 or "Traceback" not in said
    return said


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "unknown key 'step'. Did you mean 'steps'?"),
        ("data.path=absent.txt", "absent.txt"),
        ("data.tokenizer=absent/tokenizer.json", "tokenizer.json"),
        ("data.batch_size=100000", "batch"),
        ("model.recipe=absent.py:Tiny", "absent.py"),
        ("train.init_from=valid.txt", "valid.txt is not a run folder"),
        ("out=.", "is not a run folder"),
        ("out=valid.txt", "cannot use"),
    ],
)
def test_refused_before_anything_starts(job, override, message):
    assert message in run_to_failure(job, override, status=2)
    assert not (job.parent / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.recipe=broken.py:Tiny", "broken.py, line 2 does not import: ModuleNotFoundError"),
        ("optimizer.weight_deacy=0.1", "Did you mean 'weight_decay'?"),
        ("model.recipe=recipes.py:InPlace", "changes parameters in place"),
        ("model.recipe=recipes.py:Averaging", "changes parameters in place"),
    ],
)
def test_refused_by_the_trainer(job, override, message):
    (job.parent / "broken.py").write_text("import paceline\nimport no_such_module\n")
    said = run_to_failure(job, override, status=2)
    assert message in said
    assert "starting it again" not in said


def test_a_write_to_pulled_weights_is_refused_also_if_it_begins_later(job):
    said = run_to_failure(job, "model.recipe=recipes.py:LaterInPlace", "transport=tcp", status=2)
    assert "changes parameters in place" in said


def test_a_run_that_was_refused_starts_once_it_is_mended(job):
    run_to_failure(job, "model.recipe=recipes.py:InPlace", status=2)
    assert "finished 3 steps" in paceline("run", job, "train.steps=3")


def test_a_redis_that_does_not_answer(job, monkeypatch):
    monkeypatch.setenv("PACELINE_REDIS_URL", f"unix://:hunter2@{job.parent}/absent.sock")
    said = run_to_failure(job, status=2)
    assert "does not answer" in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("poison", "messages"),
    [
        ("raise", ["Traceback", 'raise RuntimeError("a tilde!")', "recipes.py"]),
        ("nan", ["the loss is nan"]),
        ("nan-gradient", ["the gradient is not finite"]),
        ("crash", ["5 trainers crashed while computing", "SIGABRT"]),
    ],
)
def test_a_batch_that_always_fails_ends_the_job(tmp_path, poison, messages):
    job = write_job(
        tmp_path,
        data={"path": "train-0.txt", "shuffle": False},
        model={"recipe": "recipes.py:Poisoned", "poison": poison},
    )
    write_text(tmp_path / "train-0.txt", 60, 0)
    with (tmp_path / "train-0.txt").open("a") as text:
        text.write("\n\n~")
    said = run_to_failure(job, f"replicas.trainer={2 if poison == 'crash' else 1}", status=1)
    results = Results(tmp_path / "run")
    for message in messages:
        assert message in said
        assert message in results.summary["error"]
    assert results.summary["state"] == "failed"
    assert f"step {len(results.metrics) + 1}" in results.summary["error"]
    assert 0 < results.checkpoints[0] == len(results.metrics) < 10
    assert all(math.isfinite(line["loss"] + line["gradient_norm"]) for line in results.metrics)


@pytest.mark.parametrize("train", [{}, {"mode": "allreduce"}, {"mode": "allreduce", "parallel": "fsdp"}])
def test_micro_batches_are_refused_for_a_loss_that_couples_rows(tmp_path, train):
    job = write_job(tmp_path, model={"recipe": "recipes.py:Contrastive"}, train=train)
    said = run_to_failure(job, "train.micro_batch_size=2", "replicas.trainer=2", status=2)
    assert "micro_batch_size would change this recipe's loss" in said
    assert "finished 2 steps" in paceline("run", job, "train.steps=2")


def test_labels_of_minus_one_are_refused_before_anything_starts(tmp_path):
    data = {"kind": "table", "path": "a.csv", "label": "y", "categorical": ["x"], "batch_size": 4}
    (job := tmp_path / "job.toml").write_text(
        tomli_w.dumps({"data": data, "model": {"recipe": "ctr"}, "train": {"steps": 1}})
    )
    (tmp_path / "a.csv").write_text("y,x\n" + "1,a\n" * 50 + "-1,b\n" * 50)
    assert "data.positive" in paceline("run", job, "--on", "slurm", "--dry-run", status=2)
    inspect = subprocess.run([sys.executable, "-m", "paceline_loader", "inspect", job], capture_output=True)
    assert (inspect.returncode, b"not -1" in inspect.stderr) == (2, True)
