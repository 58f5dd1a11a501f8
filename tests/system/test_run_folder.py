"""A run is the folder that it lies in: it moves, keeps what it was trained with, and loses nothing."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from paceline.data.text.vocabulary import load_vocabulary
from tests.recipes.samples import LLAMA
from tests.system import test_sparse_tables as clicks
from tests.system.conftest import shared_run
from tests.system.harness import Results, paceline, write_job


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights_of(run):
    return Results(run).summary["weights_sha256"]


def write_lm_job(folder):
    load_vocabulary("bytes").save(folder / "tokenizer")
    return write_job(folder, 4, data={"tokenizer": "tokenizer"}, model={"recipe": "lm", "config": LLAMA})


@pytest.fixture
def lm(tmp_path, tmp_path_factory):
    """A copy of a finished language model's project folder."""
    run = shared_run(tmp_path_factory, "lm", write_lm_job)
    return shutil.copytree(Path(run.out).parent, tmp_path / "lm")


def swap_two_ids(tokenizer):
    spec = json.loads(tokenizer.read_text())
    ids = spec["model"]["vocab"]
    ids["e"], ids["z"] = ids["z"], ids["e"]
    tokenizer.write_text(json.dumps(spec))


def test_the_coordinators_log_names_the_step_that_it_has_reached(lm):
    lines = (lm / "run/logs/coordinator-0.log").read_text()
    assert "step=4 INFO checkpoint of step 4 committed" in lines


def test_a_run_without_its_checkpoints_is_not_trained_over_and_its_model_still_serves(lm):
    tools = [("eval", lm / "run", "--json"), ("sample", lm / "run", "--length", 8)]
    said = [paceline(*tool) for tool in tools]
    shutil.rmtree(lm / "run/checkpoints")
    model, metrics = contents(lm / "run/model"), Results(lm / "run").metrics
    assert "finished already" in paceline("run", lm / "job.toml")
    assert "checkpoints of" in paceline("run", lm / "job.toml", "train.steps=6", status=2)
    assert (contents(lm / "run/model"), Results(lm / "run").metrics) == (model, metrics)
    assert [paceline(*tool) for tool in tools] == said


def test_a_copy_of_a_run_trains_itself_and_not_the_original(half, reference):
    shutil.copytree(half / "run", half / "copy")
    before = contents(half / "run")
    assert "checkpoint of step 30" in paceline("run", half / "copy/job.toml", "train.steps=40")
    assert contents(half / "run") == before
    assert weights_of(half / "copy") == reference.summary["weights_sha256"]


@pytest.mark.parametrize("moved", ["run", "project", "data and recipe"])
def test_a_run_goes_on_wherever_its_parts_are_moved(half, reference, moved):
    paceline("run", half / "job.toml", "train.steps=31")
    (there := half.parent / "a/b").mkdir(parents=True)
    if moved == "run":
        run = (half / "run").rename(there / "other")
        arguments = [run / "job.toml", "train.steps=40"]
    elif moved == "project":
        run = half.rename(there / "project") / "run"
        arguments = [run.parent / "job.toml"]
    else:
        for path in [*half.glob("train-*.txt"), half / "recipes.py"]:
            path.rename(there / path.name)
        run = half / "run"
        arguments = [
            half / "job.toml",
            f"data.path={there}/train-*.txt",
            f"model.recipe={there}/recipes.py:Tiny",
        ]
    assert "checkpoint of step 31" in paceline("run", *arguments)
    assert weights_of(run) == reference.summary["weights_sha256"]
    assert f"loss {reference.summary['validation']['loss']:.4f}" in paceline("eval", run)


@pytest.mark.parametrize("name", ["pins.json", "pinned/notes.txt", "samples/mine.png"])
def test_a_folder_with_the_users_own_files_is_not_taken_for_a_run(job, name):
    (own := job.parent / "run" / name).parent.mkdir(parents=True)
    own.write_text("mine")
    assert "is not a run folder" in paceline("run", job, status=2)
    assert contents(job.parent / "run") == {own: b"mine"}


@pytest.mark.parametrize(
    ("command", "to", "written"),
    [
        ("export", "there", "there/model.safetensors"),
        ("sample", "a.txt", "a.txt"),
        ("trace", "t.json", "t.json"),
    ],
)
def test_a_command_replaces_a_file_only_when_asked(lm, command, to, written):
    (own := lm / "out" / written).parent.mkdir(parents=True)
    own.write_text("mine")
    arguments = (command, lm / "run", "--to", lm / "out" / to)
    assert "--overwrite" in paceline(*arguments, status=2)
    assert contents(lm / "out") == {own: b"mine"}
    paceline(*arguments, "--overwrite")
    assert own.read_bytes() != b"mine"


def test_deltas_from_different_bases_lie_apart_and_name_them(tmp_path):
    job = clicks.write_job(tmp_path)
    for steps in (1, 2):
        paceline("run", job, f"train.steps={steps}")
        shutil.copytree(tmp_path / "run", tmp_path / f"day-{steps}")
    paceline("run", job, "train.steps=3")
    deltas = [
        paceline("export", tmp_path / "run", "--since", tmp_path / f"day-{day}").strip() for day in (1, 2)
    ]
    about = [safe_open(delta, "np").metadata() for delta in deltas]
    assert [(each["base_run"], each["base_step"]) for each in about] == [("day-1", "1"), ("day-2", "2")]
    assert about[0]["sha256"] == about[1]["sha256"] != about[0]["base_sha256"] != about[1]["base_sha256"]


def test_the_tools_use_the_tokenizer_that_the_run_was_trained_with(lm):
    shutil.rmtree(lm / "run")
    paceline("run", lm / "job.toml")
    tools = [("eval", lm / "run", lm / "valid.txt"), ("sample", lm / "run", "--prompt", "the", "--length", 8)]
    said = [paceline(*tool) for tool in tools]
    swap_two_ids(lm / "tokenizer/tokenizer.json")
    assert [paceline(*tool) for tool in tools] == said
    exported = Path(paceline("export", lm / "run").strip())
    assert (exported / "tokenizer.json").read_text() == (lm / "run/model/tokenizer.json").read_text()
    assert "tokenizer" in paceline("run", lm / "job.toml", "train.steps=6", status=2)


def test_the_tools_use_the_recipe_that_the_run_was_trained_with(half):
    paceline("run", half / "job.toml", "train.steps=2", "out=own")
    said = paceline("eval", half / "own")
    recipe = half / "recipes.py"
    recipe.write_text(recipe.read_text().replace(".tanh()", ".relu()"))
    assert paceline("eval", half / "own") == said


def test_an_edit_deep_in_a_large_file_is_refused_and_a_touch_is_not(tmp_path):
    job = write_job(tmp_path, 2, data={"path": "large.txt"})
    (large := tmp_path / "large.txt").write_bytes(b"some words\n\n" * 23_000_000)
    paceline("run", job)
    os.utime(large)
    paceline("run", job, "train.steps=3")
    with large.open("r+b") as file:
        file.seek(12 * 1_060_001)
        file.write(b"S")
    assert "large.txt has other contents" in paceline("run", job, "train.steps=4", status=2)
    large.unlink()


def test_init_from_refuses_columns_in_another_order(tmp_path, tmp_path_factory):
    yesterday = shared_run(tmp_path_factory, "clicks", clicks.write_job)
    reordered = ('data.categorical=["item", "user"]', f"train.init_from={yesterday.out}")
    said = paceline("run", clicks.write_job(tmp_path), *reordered, status=2)
    assert 'data.categorical: ["user", "item"] there, ["item", "user"] here' in said


def test_init_from_refuses_a_tokenizer_with_other_ids(lm):
    swap_two_ids(lm / "tokenizer/tokenizer.json")
    assert "has other ids" in paceline("run", lm / "job.toml", "out=next", "train.init_from=run", status=2)


@pytest.mark.parametrize("mode", ["sync", "allreduce"])
def test_raising_epochs_gives_the_weights_of_a_run_that_long(tmp_path, mode):
    train = {"mode": mode, "epochs": 2, "batches_per_step": 7, "keep_checkpoints": 1}
    job = write_job(tmp_path, None, data={"path": "train-0.txt"}, train=train)
    paceline("run", job, "out=whole")
    paceline("run", job, "train.epochs=1")
    assert "it is made again" in paceline("run", job)
    assert weights_of(tmp_path / "run") == weights_of(tmp_path / "whole")
    ours, whole = ([line["loss"] for line in Results(tmp_path / each).metrics] for each in ("run", "whole"))
    assert ours == whole


def test_a_run_of_epochs_ends_when_its_learning_rate_has_decayed_to_zero(tmp_path):
    job = write_job(tmp_path, None, optimizer={"decay_steps": 8, "min_lr_ratio": 0}, train={"epochs": 1})
    assert "finished 8 steps" in paceline("run", job)
    assert "decays to 0" in paceline("run", job, "train.epochs=2", status=2)
