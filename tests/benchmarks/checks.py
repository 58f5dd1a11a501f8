"""What audits and `train.portable` cost, and whether the latter gives an emulated Intel Haswell these bits.

The emulation needs `qemu-x86_64`, which Debian has in `qemu-user`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from paceline.config.train import TrainConfig
from paceline.service.admission import PORTABLE
from tests.benchmarks.faults import Bench, gaps
from tests.benchmarks.step import ROUNDS
from tests.benchmarks.workload import write_job
from tests.system.harness import Results, Run, paceline

SHARE = TrainConfig(steps=1).audit
TRAINING = """
import torch
from torch import nn
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.tables.dense.portable_sqrt import use_portable_sqrt

use_portable_sqrt()
torch.set_num_threads(1)
torch.manual_seed(0)
block = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(2), block, nn.Flatten())
mean, square = ([torch.zeros_like(each) for each in model.parameters()] for _ in range(2))
for _ in range(3):
    nn.functional.cross_entropy(model(torch.randn(8, 3, 10, 10)), torch.arange(8)).backward()
    for each, first, second in zip(model.parameters(), mean, square):
        first.lerp_(each.grad, 0.1), second.lerp_(each.grad.square(), 0.01)
        each.data -= 0.001 * first / (second.sqrt() + 1e-8)
(fingerprint := Fingerprint()).add("", nn.utils.parameters_to_vector(model.parameters()))
print(fingerprint.hexdigest())
"""


def main():
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job = write_job(Path(scratch), mode="allreduce")
        settings = {
            "no checks": "train.deterministic=false",
            "the defaults": f"train.audit={SHARE}",
            "all audited": "train.audit=1",
            "portable": "train.portable=true",
        }
        times = defaultdict(list)
        for turn, name in product(range(ROUNDS), settings):
            times[name] += step_times(job, f"{name}{turn}", settings[name])
        steps = {name: median(each) for name, each in times.items()}
        for name, step in steps.items():
            print(f"  {name:<14} {1000 * step:4.0f} ms a step, {step / steps['no checks']:.3f}x", flush=True)
        # Audits are too rare to move a median.
        mean = (1 - SHARE) * steps["the defaults"] + SHARE * steps["all audited"]
        print(f"  the defaults, with their share of audits: {mean / steps['no checks']:.3f}x (mark: 1.02)")
        stall = median(stall_at_joining(job, f"joining{turn}") for turn in range(ROUNDS))
        print(f"  a trainer that joins stalls the job for {stall:.2f} steps (mark: 1)", flush=True)
    compare_with_haswell()


def stall_at_joining(job, out):
    with Run(job, "replicas.trainer=1", out=job.parent / out) as run:
        bench = Bench(run, trainers=1)
        usual, seen = median(gaps(bench.steps(6))), len(bench.watch.times)
        paceline("scale", run.out, "trainer=2")
        run.until_ready("trainer", 2)
        bench.steps(6)
        return max(gaps([line["seconds"] for line in run.metrics[seen - 1 :]])) / usual - 1


def step_times(job, out, setting):
    paceline("run", job, "train.steps=20", f"out={out}", setting)
    seconds = [line["seconds"] for line in Results(job.parent / out).metrics[4:-1]]
    return list(map(float.__sub__, seconds[1:], seconds))


def compare_with_haswell():
    if not (qemu := shutil.which("qemu-x86_64")):
        sys.exit("install qemu-user, to compare with another processor")
    for name, variables in {"by default": {}, "portable": PORTABLE}.items():
        here, there = (
            subprocess.run(
                [*prefix, sys.executable, "-c", TRAINING],
                env=os.environ | variables,
                capture_output=True,
                text=True,
                check=True,
            ).stdout
            for prefix in ([], [qemu, "-cpu", "Haswell"])
        )
        print(
            f"  {name}, an emulated Haswell trains to {'the same' if here == there else 'other'} bits",
            flush=True,
        )


if __name__ == "__main__":
    main()
