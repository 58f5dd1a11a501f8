"""What each fault costs a running job, with torchft beside the death of a trainer.

A stall is the longest gap between two steps after the fault, less the usual gap.
"""

import os
import random
import signal
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from tests.benchmarks import faults_peer
from tests.benchmarks.workload import plain_parts, write_job
from tests.system.harness import Run, StepWatch

ROUNDS = int(os.environ.get("ROUNDS", 5))
CHECKPOINT_EVERY = 12


def main():
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job = write_job(Path(scratch))
        batch = time_one_batch(job)
        with Run(job) as run:
            bench = Bench(run)
            usual = bench.usual_step()
            killed = median(bench.strike("trainer", signal.SIGKILL)[0] for _ in range(ROUNDS)) - usual
            frozen = median(bench.strike("trainer", signal.SIGSTOP)[0] for _ in range(ROUNDS)) - usual
        with Run(job, f"train.checkpoint_every={CHECKPOINT_EVERY}", out=job.parent / "saving") as run:
            bench = Bench(run)
            pause, cost = bench.checkpoint_costs()
            deaths = {
                service: median(bench.strike(service, signal.SIGKILL)[1] for _ in range(ROUNDS))
                for service in ("params", "redis", "coordinator")
            }
        print(f"A step takes {usual:.2f} s and a batch alone {batch:.2f} s. Medians of {ROUNDS}:")
        print(f"  stall, trainer killed      {killed:5.2f} s, or batch {killed - batch:+.2f} s (mark: +0.25)")
        for name, settings in faults_peer.SETTINGS.items():
            stall = median(faults_peer.stall(job, settings) for _ in range(min(ROUNDS, 3)))
            print(
                f"    torchft, {name:<15} {stall:5.2f} s, and the batch is lost; {stall / killed:.1f}x ours"
            )
        print(f"  stall, trainer frozen      {frozen:5.2f} s (mark: 2)")
        for service, seconds in deaths.items():
            mark = {"params": " (mark: 1.5)", "redis": " (mark: 10)"}.get(service, "")
            print(f"  {service + ' killed':<26} {seconds:5.2f} s to the next step{mark}")
        print(f"  checkpoint                 {pause:5.2f} s more for the next step, {cost:.2f} s for four")


def time_one_batch(job):
    recipe, model, _, batches = plain_parts(job, 0, 12)
    times = [time.monotonic()]
    for batch in batches:
        recipe.loss(model, batch).backward()
        model.zero_grad()
        times.append(time.monotonic())
    return median(gaps(times))


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


class Bench:
    def __init__(self, run, trainers=2):
        self.trainers = trainers
        self.run, self.watch, self.rng = run, StepWatch(run.out), random.Random(0)
        self.settle()

    def steps(self, count):
        """Wait for so many more steps. Returns when each ended, and the one before them."""
        self.watch.poll()
        seen = len(self.watch.times)
        self.run.until(lambda: self.watch.poll() and len(self.watch.times) >= seen + count, "more steps")
        return self.watch.times[max(seen - 1, 0) :]

    def settle(self):
        self.run.until_ready("trainer", self.trainers)
        self.steps(4)

    def usual_step(self):
        return median(gaps(self.steps(15)))

    def strike(self, service, number):
        """At a random point of a step. Returns the longest gap, and the time from the fault to its end."""
        if service == "params":
            self.run.until(self.run.standby, "a shard stands by")
        pid, usual = self.run.members(service)[0].pid, median(gaps(self.steps(2)))
        time.sleep(self.rng.random() * usual)
        struck = time.monotonic()
        os.kill(pid, number)
        times = self.steps(3)
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
        self.settle()
        start, end = max(pairwise(times), key=lambda pair: pair[1] - pair[0])
        return end - start, end - struck

    def checkpoint_costs(self):
        self.run.until(lambda: self.watch.poll() > (ROUNDS + 1) * CHECKPOINT_EVERY, "enough checkpoints")
        took = gaps([line["seconds"] for line in self.run.metrics])
        cycles = [took[n * CHECKPOINT_EVERY - 1 :][:CHECKPOINT_EVERY] for n in range(1, ROUNDS + 1)]
        pause = median(cycle[0] - median(cycle[4:]) for cycle in cycles)
        return pause, median(sum(cycle[:4]) - 4 * median(cycle[4:]) for cycle in cycles)


if __name__ == "__main__":
    main()
