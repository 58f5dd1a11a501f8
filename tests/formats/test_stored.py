"""What any release has stored opens whole. Values are compared to rounding, as processors differ."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from paceline import Loader, LocalCluster, ParamClient, Run
from tests.formats.write import HOME, as_lists, pull, push_and_pull, relocate
from tests.system.harness import Results, paceline


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    relocate(tmp_path, HOME, tmp_path)
    return tmp_path


def test_a_run_resumes_with_its_weights_tables_optimizers_and_position(stored):
    output = paceline("run", stored / "job.toml", "train.steps=6", "replicas.params=1")
    assert "resuming from the checkpoint of step 3" in output
    assert [line["step"] for line in Results(stored / "run").metrics] == [1, 2, 3, 4, 5, 6]
    for name in ("model.safetensors", "tables/features.safetensors"):
        found, expected = (load_file(stored / folder / name) for folder in ("run/model", "expected"))
        torch.testing.assert_close(found, expected)


def test_a_run_opens_where_it_was_never_written(stored):
    relocate(stored, stored, HOME)
    assert "step 3, train: loss" in paceline("eval", stored / "run", "--split", "train")
    assert "from the checkpoint of step 3" in paceline("run", stored / "run/job.toml", "train.steps=6")
    found, expected = (load_file(stored / each / "model.safetensors") for each in ("run/model", "expected"))
    torch.testing.assert_close(found, expected)


def test_a_run_remembers_its_scheduler(stored):
    status = Run(stored / "run").status()
    assert (status.on, status.id, status.state, status.step) == ("slurm", "42", "stopped", 3)


def test_a_loader_goes_on_from_its_state(stored):
    saved = json.loads((stored / "loader.json").read_text())
    with Loader.from_job(stored / "job.toml") as loader:
        loader.load_state_dict(saved["state"])
        assert [as_lists(loader.get_batch()) for _ in saved["following"]] == saved["following"]


def test_saved_tables_load_with_their_optimizers_and_their_deltas(stored):
    folder = stored / "tables"
    values = json.loads((folder / "values.json").read_text())
    with LocalCluster() as cluster, ParamClient(cluster.url) as client:
        client.load(str(folder / "checkpoint")).result()
        assert pull(client) == values["before"]
        assert push_and_pull(client, -0.5) == pytest.approx(values["after"], rel=1e-5)
        client.load(str(folder / "base")).result()
        assert pull(client) == values["before"]
        client.load([str(folder / "base"), str(folder / "delta")]).result()
        assert pull(client) == values["after"]
