"""The promise on a GPU, for `make test-gpu`. It needs no network, and one GPU is enough.

With PACELINE_TESTS_DEVICE=cpu the same tests run on a CPU, which checks the tests themselves.
"""

import os

import pytest
import torch

from tests.system.faults import Faults
from tests.system.harness import Results, Run, paceline, write_job, write_llama_job

DEVICE = os.environ.get("PACELINE_TESTS_DEVICE", "cuda")
pytestmark = [
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="there is no GPU")
]
pytestmark += [pytest.mark.cold] if DEVICE == "cuda" else []


def write(folder, recipe, **train):
    return write_job(
        folder,
        20,
        model={"recipe": f"recipes.py:{recipe}"},
        train={"device": DEVICE, "mode": "allreduce", **train},
    )


@pytest.mark.parametrize(
    ("recipe", "train"),
    [("Tiny", {"precision": "bfloat16"}), ("Steep", {"precision": "float16"}), ("Recurrent", {})],
)
def test_two_trainers_with_a_death_end_as_one_does(tmp_path, recipe, train):
    """On one GPU their bytes go through the CPU, and on two through NCCL."""
    job, faults = write(tmp_path, recipe, **train), Faults(tmp_path / "faults")
    paceline("run", job, "out=alone")
    faults.at("mid_collective", 7, "SIGKILL", "trainer")
    with Run(job, "replicas.trainer=2", env=faults.env) as run:
        run.finish().assert_equals(Results(tmp_path / "alone"))
    assert len(faults.fired()) == 1
    assert "which the trainers still hold" in run.output


def test_sync_over_tcp_copies_buckets_to_and_from_the_device_beside_the_model(tmp_path):
    paceline("run", job := write_llama_job(tmp_path, device=DEVICE), "out=near")
    paceline("run", job, "transport=tcp")
    Results(tmp_path / "run").assert_equals(Results(tmp_path / "near"))


def test_sync_takes_a_recurrent_model_that_flattens_its_parameters(tmp_path):
    paceline("run", write(tmp_path, "Recurrent", mode="sync"))
    losses = [line["loss"] for line in Results(tmp_path / "run").metrics]
    assert losses[-1] < losses[0]
