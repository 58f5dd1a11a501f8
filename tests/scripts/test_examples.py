"""Each example matches its plain version, and ends with one hash however it is run."""

import difflib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.scripts.harness import python
from tests.system.harness import Results, Run, is_running, paceline, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = [path.stem.removesuffix("_plain") for path in sorted(EXAMPLES.glob("*_plain.py"))]


@pytest.fixture(params=NAMES)
def script(request, tmp_path):
    return Path(shutil.copy(EXAMPLES / f"{request.param}.py", tmp_path))


def test_with_its_randomness_off_it_matches_its_plain_version(script, tmp_path):
    """The classifier's four batches make one of the plain version's. The others take one batch a step."""
    is_accumulated = script.stem == "classifier"
    own, plain = ([], ["--batch-size", 32]) if is_accumulated else (["--batches-per-step", 1], [])
    python(script, "--no-random", *own)
    save = f"torch.save(found['model'].state_dict(), '{tmp_path}/plain.pt')"
    python(EXAMPLES / f"{script.stem}_plain.py", "--no-random", *plain, then=save)
    ours = load_file(tmp_path / "runs" / script.stem / "model/model.safetensors")
    torch.testing.assert_close(ours, torch.load(tmp_path / "plain.pt"), atol=1e-5, rtol=0)


def test_it_ends_with_one_hash_under_python_on_three_workers_and_through_kills(script, tmp_path, faults):
    python(script)
    reference = Results(tmp_path / "runs" / script.stem)
    assert reference.metrics[-1]["step"] >= 40
    faults.at("in_other", 4, "SIGKILL")
    faults.at("in_main", 8, "SIGKILL")
    faults.at("mid_step", 12, "SIGKILL", "coordinator")
    faults.at("mid_step", 17, "SIGKILL", "redis")
    faults.hold(24)
    settings = ("replicas.trainer=3", "train.checkpoint_every=10")
    with Run(script, *settings, env=faults.env) as run:
        faults.play(run)
        run.until(lambda: run.launch.restarts == 4, "every restart")
        faults.hold(35)
        run.until(lambda: max(run.checkpoints, default=0) >= 20, "a checkpoint")
        assert "3 trainers form the group" in run.output and "resuming from" not in run.output
        family = run.descendants()
    wait_until(lambda: not any(map(is_running, family)), "the end of every process")
    assert "resuming from the checkpoint" in paceline("run", script, f"out={run.out}", *settings)
    run.assert_equals(reference)


def test_the_classifier_changes_six_lines():
    plain, ported = (
        [each.strip() for each in (EXAMPLES / name).read_text().splitlines() if each]
        for name in ("classifier_plain.py", "classifier.py")
    )
    assert sum(line.startswith("+") for line in difflib.ndiff(plain, ported)) <= 6
