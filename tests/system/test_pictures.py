"""A job on pictures keeps the promise too."""

import numpy as np
from PIL import Image

from tests.system.harness import Results, Run, paceline, write_job


def test_the_same_weights_through_faults(tmp_path, faults):
    rng = np.random.default_rng(0)
    for number in range(150):
        (folder := tmp_path / "pictures" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(80 * (1 + number % 3), size=(14, 20, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )
    data = {
        "kind": "image",
        "path": "pictures",
        "validation": 0.2,
        "max_length": None,
        "crop_size": 8,
        "load_size": 12,
    }
    job = write_job(tmp_path, data=data, model={"recipe": "recipes.py:Pictures"})
    paceline("run", job, "out=calm")
    for step, victim in enumerate(["loader", "tokenizer", "trainer", "coordinator", "params", "redis"], 1):
        faults.at("mid_step", 5 * step, "SIGKILL", victim)
    faults.at("mid_step", 35, "SIGSTOP", "tokenizer")
    faults.hold(39)
    with Run(job, "replicas.tokenizer=2", "replicas.loader=2", env=faults.env) as run:
        faults.play(run)
        faults.hold(None)
        run.finish().assert_equals(Results(tmp_path / "calm"))
    assert run.summary["restarts"] == 6
