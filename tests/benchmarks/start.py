"""From the command to the end of the first step, beside a plain script with the same model and batches."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.benchmarks.workload import LLAMA, OPTIMIZER, write_job
from tests.system.harness import Run, StepWatch

PLAIN = f"""
import torch, transformers
config = transformers.AutoConfig.for_model(vocab_size=257, **{LLAMA})
model = transformers.AutoModelForCausalLM.from_config(config)
optimizer = torch.optim.AdamW(model.parameters(), **{OPTIMIZER})
ids = torch.tensor(list(open("text.txt", "rb").read(8 * 128))).view(8, 128)
model(ids, labels=ids).loss.backward()
optimizer.step()
print(flush=True)
"""


def plain(job):
    start = time.monotonic()
    with subprocess.Popen([sys.executable, "-c", PLAIN], cwd=job.parent, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.monotonic() - start


def ours(job, *settings):
    start = time.monotonic()
    with Run(job, *settings, out=Path(tempfile.mkdtemp(dir=job.parent), "run")) as run:
        run.until(StepWatch(run.out).poll, "the first step")
        return time.monotonic() - start


def main():
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job = write_job(Path(scratch))
        contestants = {
            "a plain script": lambda: plain(job),
            "paceline run, one trainer": lambda: ours(job, "replicas.trainer=1"),
            "paceline run, two trainers": lambda: ours(job),
        }
        turns = [[run() for run in contestants.values()] for _ in range(3)]
    seconds = list(map(median, zip(*turns, strict=True)))
    for name, each in zip(contestants, seconds, strict=True):
        print(f"  {name:<28} {each:5.1f} s  {each / seconds[0]:.2f}x")
    print("The mark is 1.3x.")


if __name__ == "__main__":
    main()
