"""With copies, neither a shard's death nor that of Redis makes a step again."""

from pathlib import Path

import psutil
import pytest

from tests.chaos import copies
from tests.system.harness import Results, Run, paceline

SETTINGS = ["tables.features.dtype=float16", "replicas.params=1", "replicas.trainer=1"]


@pytest.mark.parametrize("mode", ["sync", "allreduce"])
def test_both_copies_die_in_turn_and_then_redis(tmp_path, mode):
    (pace := tmp_path / "pace").write_text("0.03")
    with Run(job := copies.write_job(tmp_path, pace, mode), *SETTINGS) as run:
        logs = Path(run.out, "logs")

        def is_whole():
            return "every shard has" in copies.logged(logs, "every shard has|going on from")[-1]

        run.until_step(3)
        for member in (*run.members("params"), *run.members("redis")):
            run.until(is_whole, "a new copy")
            psutil.Process(member.pid).kill()
            run.until_step(len(run.metrics) + 3)
        assert not copies.steps_made_again(logs)
        assert len(copies.logged(logs, "going on from")) >= 3
        paceline("stop", run.out)
    pace.write_text("0")
    steps = run.summary["steps"] + 1
    for out in ("run", "calm"):
        paceline("run", job, *SETTINGS, "replicas.copies=1", f"train.steps={steps}", f"out={out}")
    run.assert_equals(Results(tmp_path / "calm"))
