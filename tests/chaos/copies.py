"""A job with sparse tables and two copies of each shard. No shard loses its last copy."""

import re
import shutil
from pathlib import Path

from tests.chaos.faults import signal_one
from tests.chaos.local import Local
from tests.system import test_sparse_tables

VICTIMS = ["loader", "tokenizer", "trainer", "params", "params", "params", "coordinator", "redis"]


def write_job(folder, pace, mode):
    shutil.copy(Path(__file__).with_name("paced_clicks.py"), folder)
    train = {"steps": 10**9, "batches_per_step": 3, "threads": 1, "mode": mode, "validate_every": 25}
    return test_sparse_tables.write_job(
        folder,
        model={"recipe": "paced_clicks.py:PacedClicks", "pace": str(pace), "hidden": [8], "dropout": 0.1},
        train=train | {"delta_seconds": 0.5, "keep_checkpoints": 2},
        replicas={"trainer": 2, "params": 2, "copies": 2},
    )


def logged(logs, pattern):
    lines = (line for path in logs.glob("coordinator-*.log") for line in path.read_text().splitlines())
    return sorted((line for line in lines if re.search(pattern, line)), key=lambda line: line.split()[:2])


def steps_made_again(logs):
    return logged(logs, "resuming from the checkpoint|starting from step 0")


class Copies(Local):
    struck_at = -3

    def strike(self, rng):
        (action,) = rng.choices(["kill", "freeze", "terminate"], [5, 3, 1])
        fault = signal_one(rng, action, self.expendable, VICTIMS)
        if fault and fault.detail.startswith(("params", "trainer")):
            self.struck_at = len(self.run.metrics)
        return fault

    def expendable(self, service):
        """Steps are made only while all holders live. In `allreduce` mode, trainers hold a copy too."""
        is_rank = service == "trainer" and "allreduce" in self.job.read_text()
        if service == "params" or is_rank:
            news = logged(Path(self.run.out, "logs"), "every shard has|going on from")
            groups = logged(Path(self.run.out, "logs"), "form the group")
            is_whole = "every shard has" in news[-1] and not (is_rank and "1 trainers" in groups[-1])
            if not (is_whole and len(self.run.metrics) >= self.struck_at + 3):
                return []
        return self.processes_of(service)
