"""`allreduce` against DistributedDataParallel where communication bounds a step: 17 M parameters, 16 tokens.

Both keep freed memory, as trainers do. Memory is a trainer's proportional set size, so pages that two share
count half for each.
"""

import signal
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from tests.benchmarks import faults_peer
from tests.benchmarks.faults import Bench
from tests.benchmarks.step import KEPT_MEMORY, ROUNDS, STEPS, compare, ddp, paceline
from tests.benchmarks.workload import LLAMA, write_job
from tests.system.harness import Run, StepWatch

WIDE = LLAMA | {"hidden_size": 512, "intermediate_size": 1152}


def main():
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        for each, mark in ((4, 1.15), (1, 1.0)):
            job = write_job(
                Path(scratch), {"max_length": 16, "batch_size": 1}, WIDE, batches_per_step=2 * each
            )
            print(f"{each} batches for each of 2 trainers (mark: {mark}x):")
            contestants = {
                "DDP": lambda job=job: ddp(job, KEPT_MEMORY),
                "allreduce": lambda job=job: paceline(job, "allreduce"),
                "allreduce over TCP": lambda job=job: paceline(job, "allreduce", "transport=tcp"),
            }
            if each == 1:
                contestants["sync over TCP"] = lambda job=job: paceline(job, "sync", "transport=tcp")
            turns = compare(contestants, ROUNDS)
        ours, theirs = trainer_memory(job), median(turn["DDP"]["memory"] for turn in turns)
        print(f"Memory: {ours / 1e6:.0f} MB, and DDP {theirs / 1e6:.0f} MB (mark: DDP's, plus 68 MB)")
        compare_deaths(write_job(Path(scratch), batches_per_step=3, mode="allreduce"))


def compare_deaths(job):
    with Run(job, "replicas.trainer=3") as run:
        bench = Bench(run, trainers=3)
        usual = bench.usual_step()
        stall = median(bench.strike("trainer", signal.SIGKILL)[0] for _ in range(ROUNDS)) - usual
    # With a join timeout of 100 ms, three replicas on fewer cores keep leaving each other behind.
    tuned = faults_peer.SETTINGS["tuned"] | {"join_timeout_ms": 2000}
    theirs = median(faults_peer.stall(job, tuned, 3) for _ in range(min(ROUNDS, 3)))
    print(f"One of three trainers is killed, with steps of {usual:.2f} s (mark: one step and 0.3 s):")
    print(f"  a stall of {stall:.2f} s; torchft tuned {theirs:.2f} s, and it loses the batch")


def trainer_memory(job):
    out = job.parent / f"run-{time.monotonic_ns()}"
    with Run(job, "train.mode=allreduce", out=out) as run:
        watch = StepWatch(out)
        run.until(lambda: watch.poll() >= STEPS, "a steady state")
        return max(psutil.Process(member.pid).memory_full_info().pss for member in run.members("trainer"))


if __name__ == "__main__":
    main()
