"""A step of `sync` and of `allreduce` against DistributedDataParallel, and `async` with a slow trainer.

Paceline's time is all that happens between two steps, data included. DDP's batches are in memory beforehand.
Trainers keep glibc from returning freed memory, so DDP is also shown with that setting.
"""

import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from tests.benchmarks.ddp import run_ddp
from tests.benchmarks.workload import write_job
from tests.system.harness import Run, StepWatch

ROUNDS = int(os.environ.get("ROUNDS", 5))
WARM_UP, STEPS = 8, 38
KEPT_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
SLOWED = """
import os, time, paceline, torch

class Slowed(paceline.LanguageModel):
    def loss(self, model, batch):
        began, loss = time.monotonic(), super().loss(model, batch)

        def dawdle():
            time.sleep(2 * (time.monotonic() - began))

        if os.environ["LOCAL_RANK"] == "1":
            loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(dawdle))
        return loss
"""


def main():
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job = write_job(Path(scratch))
        print(f"Median step over steps {WARM_UP + 1}-{STEPS} (marks: sync 1.0x DDP, allreduce 1.0x):")
        turns = compare(
            {
                "DDP": lambda: ddp(job),
                "sync": lambda: paceline(job, "sync"),
                "allreduce": lambda: paceline(job, "allreduce"),
                "DDP, keeping freed memory": lambda: ddp(job, KEPT_MEMORY),
            },
            ROUNDS,
        )
        first = median(turn["sync"]["first"] for turn in turns)
        print(f"From the command to the first step (mark: 20 s): {first:.1f} s")

        (job.parent / "slowed.py").write_text(SLOWED)
        job.write_text(job.read_text().replace('recipe = "lm"', 'recipe = "slowed.py:Slowed"'))
        print(
            "With one trainer three times slower (mark: async at 1.5x DDP's throughput, or 0.67x its step):"
        )
        compare({"DDP": lambda: ddp(job, steps=20), "async": lambda: paceline(job, "async")}, min(ROUNDS, 3))


def compare(contestants, rounds):
    turns = [{name: run() for name, run in contestants.items()} for _ in range(rounds)]
    base = median(turn["DDP"]["step"] for turn in turns)
    for name in contestants:
        times = sorted(1000 * turn[name]["step"] for turn in turns)
        middle = median(times)
        spread, loss = f"{times[0]:.0f}-{times[-1]:.0f}", turns[0][name]["loss"]
        print(
            f"  {name:<26} {middle:4.0f} ms ({spread})  {middle / 1000 / base:.2f}x  loss {loss:.4f}",
            flush=True,
        )
    return turns


def paceline(job, mode, *settings):
    start, out = time.monotonic(), job.parent / f"run-{time.monotonic_ns()}"
    with Run(job, f"train.steps={STEPS}", f"train.mode={mode}", *settings, out=out) as run:
        run.until(StepWatch(out).poll, "the first step")
        first = time.monotonic() - start
        run.process.wait()  # Polling would take time from the trainers.
        lines = run.finish().metrics
    return {
        "step": usual_step([line["seconds"] for line in lines], mode),
        "first": first,
        "loss": lines[-1]["loss"],
    }


def ddp(job, environment=None, steps=STEPS):
    result = run_ddp(job, steps, environment)
    return result | {"step": usual_step(result["times"], "DDP")}


def usual_step(ends, mode):
    """The median leaves out what happens once in a run. In `async`, steps have two lengths."""
    steps = [later - earlier for earlier, later in pairwise(ends[WARM_UP - 1 :])]
    return mean(steps) if mode == "async" else median(steps)


if __name__ == "__main__":
    main()
