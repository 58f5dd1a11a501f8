"""Kills, freezes, resizes and corrupts a job at random, then compares it with an undisturbed one.

    python -m tests.chaos [--faults N] [--minutes M] [--seed S] [--mode allreduce] [--hosts]

Faults come in bursts, so that some strike during the recovery from others. After each burst the job must get
further than it has ever been, or it counts as hung. The seed fixes the schedule; timing does the rest.
"""

import argparse
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos import copies
from tests.chaos.hosts import Hosts
from tests.chaos.local import Local
from tests.system.harness import Results, StepWatch, paceline, write_job

HANG_SECONDS = 120
CORRUPT_EVERY = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--minutes", type=float, help="go on for this long, in place of --faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=["sync", "allreduce"], default="sync")
    parser.add_argument("--hosts", action="store_true", help="a network namespace for each host; needs root")
    parser.add_argument("--copies", type=int, choices=[1, 2], default=1)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    folder, start = Path(tempfile.mkdtemp(prefix="paceline-chaos-")), time.monotonic()
    print(f"seed {options.seed}; the runs are in {folder}, which is kept on failure", flush=True)
    (pace := folder / "pace").write_text("0.03")
    job = write_job(
        folder,
        steps=10**9,
        model={"recipe": "recipes.py:Paced", "pace": str(pace)},
        train={"checkpoint_every": 7, "validate_every": 25, "keep_checkpoints": 2, "mode": options.mode},
        replicas={"trainer": 2, "params": 2},
    )

    if options.copies > 1:
        job = copies.write_job(folder, pace, options.mode)

    def is_enough(count):
        return time.monotonic() - start > 60 * options.minutes if options.minutes else count >= options.faults

    with (Hosts if options.hosts else copies.Copies if options.copies > 1 else Local)(job) as cluster:
        tally, step = torment(cluster, StepWatch(folder / "run"), random.Random(options.seed), is_enough)
    print(f"{tally.total()} faults in {time.monotonic() - start:.0f} s: {dict(sorted(tally.items()))}")

    loads, needless = checkpoint_loads(folder / "run/logs")
    if options.copies > 1:
        again = copies.steps_made_again(folder / "run/logs")
        assert not again, again
        print("no finished step was made again")
    pace.write_text("0")
    for out in ("run", "undisturbed"):
        settings = (
            f"out={out}",
            f"train.steps={step + 10}",
            "replicas.params=1",
            "replicas.copies=1",
            "train.mode=sync",
        )
        paceline("run", job, *settings, timeout=None)
    disturbed = Results(folder / "run")
    disturbed.assert_equals(Results(folder / "undisturbed"))
    print(f"after {step + 10} steps, both have the same metrics and {disturbed.summary['weights_sha256']}")
    if options.mode == "allreduce":
        print(f"a checkpoint was read {loads} times, {len(needless)} of them while a rank lived: {needless}")
        assert len(needless) <= tally["wrong gradients"], "only a failed audit may send living ranks back"
    shutil.rmtree(folder)


def checkpoint_loads(logs):
    """How often a group has read one, and when it did so though a process that had been a rank lived on."""
    text = "".join(path.read_text() for path in logs.glob("trainer-*.log"))
    joins = re.findall(r"^(\S+ \S+) (\S+) .* rank (\d+) of .* from (.*)$", text, re.MULTILINE)
    loads = sorted(when for when, _, rank, source in joins if (rank, source) == ("0", "a checkpoint"))
    kept = [(when, member) for when, member, _, source in joins if source != "a checkpoint"]
    last_heard = {member: when for when, member, *_ in sorted(joins)}
    needless = [at for at in loads if any(when < at <= last_heard[member] for when, member in kept)]
    return len(loads), needless


def torment(cluster, watch, rng, is_enough):
    tally, mendings = Counter(), []

    def wait(is_over):
        while not is_over():
            for due in [each for each in mendings if each[0] < time.monotonic()]:
                mendings.remove(due)
                due[1]()
            cluster.tend()
            time.sleep(0.02)

    def note(fault):
        tally[fault.kind] += 1
        print(f"{tally.total():4}  step {watch.poll():5}  {fault.kind} {fault.detail}", flush=True)

    def pause(seconds):
        end = time.monotonic() + seconds
        wait(lambda: time.monotonic() > end)

    def await_progress():
        target, deadline = watch.poll() + 2, time.monotonic() + HANG_SECONDS
        wait(lambda: watch.poll() >= target or time.monotonic() > deadline)
        assert watch.poll() >= target, f"the job hangs at step {target - 2}"

    await_progress()
    while not is_enough(tally.total()):
        for _ in range(rng.choice([1, 2, 3, 4])):
            pause(rng.choice([0.0, 0.1, 1.0]) * rng.random())
            # Each fault draws from a generator of its own, so that one which misses shifts no later one.
            if fault := cluster.strike(random.Random(rng.random())):
                note(fault)
                if fault.mend:
                    mendings.append((time.monotonic() + fault.seconds, fault.mend))
        await_progress()
        if type(cluster) is Local and tally.total() > CORRUPT_EVERY * (tally["wrong gradients"] + 0.5):
            wait(lambda: not mendings)
            note(cluster.corrupt(random.Random(rng.random())))
            await_progress()
    wait(lambda: not mendings)
    await_progress()
    return tally, watch.poll()


if __name__ == "__main__":
    main()
