"""`sync` against DistributedDataParallel on a link that takes about as long as the model does.

The shard is at the first site, so the far trainer's pull and push cross the link one after the other.
"""

import tempfile
from pathlib import Path

from tests.benchmarks.ddp import run_ddp
from tests.benchmarks.sites import run_across, two_sites
from tests.benchmarks.step import KEPT_MEMORY, ROUNDS, STEPS, compare, usual_step
from tests.benchmarks.workload import write_job

MEGABITS = 2000


def ddp(job):
    with two_sites(MEGABITS) as sites:
        result = run_ddp(job, STEPS, KEPT_MEMORY, sites, "wan")
    return result | {"step": usual_step(result["times"], "DDP")}


def sync(job):
    with two_sites(MEGABITS) as sites:
        lines = run_across(sites, job, f"train.steps={STEPS}", "train.mode=sync")
    return {"step": usual_step([line["seconds"] for line in lines], "sync"), "loss": lines[-1]["loss"]}


def main():
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job = write_job(Path(scratch))
        print(f"Two sites, with {MEGABITS:,} Mbit/s each way:")
        compare({"DDP": lambda: ddp(job), "sync": lambda: sync(job)}, ROUNDS)


if __name__ == "__main__":
    main()
