"""What audits and `train.portable` cost, and whether the latter gives an emulated Intel Haswell these bits.

The emulation needs `qemu-x86_64`, which Debian has in `qemu-user`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from paceline.service.admission import PORTABLE
from tests.benchmarks.step import ROUNDS
from tests.benchmarks.workload import write_job
from tests.system.harness import Results, paceline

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
            "the defaults": "train.audit=0.01",
            "portable": "train.portable=true",
        }
        turns = [
            {name: step_times(job, f"{name}{turn}", each) for name, each in settings.items()}
            for turn in range(ROUNDS)
        ]
    base = median(step for turn in turns for step in turn["no checks"])
    print("The median step. Audits, which are rare, add 1% to the default's (mark: 1.02x in all):")
    for name in settings:
        step = median(step for turn in turns for step in turn[name])
        print(f"  {name:<14} {1000 * step:4.0f} ms  {step / base:.3f}x", flush=True)
    compare_with_haswell()


def step_times(job, out, setting):
    paceline("run", job, "train.steps=25", f"out={out}", setting)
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
