"""A script under `Training`, against the same script as a plain loop and under accelerate with DDP.

A Llama of 5 M parameters, fused AdamW, batches of 4 x 128 from a DataLoader, and one thread a process.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.benchmarks.peers import isolated
from tests.benchmarks.step import KEPT_MEMORY, ROUNDS
from tests.benchmarks.workload import LLAMA, OPTIMIZER

START = f"""
import statistics, sys, time, torch, transformers
from pydoc_data.topics import topics

torch.manual_seed(0)
torch.set_num_threads(1)
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 128, 128)
loader = torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True)
config = transformers.AutoConfig.for_model(vocab_size=256, **{LLAMA})
model = transformers.AutoModelForCausalLM.from_config(config)
optimizer, times = torch.optim.AdamW(model.parameters(), **{OPTIMIZER}), []
"""
PLAIN = """
batches = iter(loader)
for _ in range(20):
    for batch in (next(batches), next(batches)):
        (model(batch, labels=batch).loss / 2).backward()
"""
ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
for _, batch in zip(range(20), loader):
    accelerator.backward(model(batch, labels=batch).loss)
"""
TRAINING = """
import paceline
settings = {"batches_per_step": 2, "threads": 1, "out": sys.argv[1]}
training = paceline.Training(loader, model=model, optimizer=optimizer, **settings)
for step in training.steps(20):
    for batch in step:
        model(batch, labels=batch).loss.backward()
"""
END = """    optimizer.step()
    optimizer.zero_grad()
    times.append(time.monotonic())
print(f"step: {statistics.median(b - a for a, b in zip(times[4:], times[5:]))} s")
"""


def main():
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        plain, accelerate, training = (
            Path(scratch, f"{name}_loop.py") for name in ("plain", "accelerate", "training")
        )
        for path, loop in ((plain, PLAIN), (accelerate, ACCELERATE), (training, TRAINING)):
            path.write_text(START + loop + END)
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
        ]
        run = [sys.executable, "-m", "paceline_launcher", "run", training, "replicas.trainer=2"]
        print("One process (mark: 1.03x):")
        compare(
            scratch,
            {
                "a plain loop": lambda out: [sys.executable, plain],
                "Training": lambda out: [sys.executable, training, out],
            },
        )
        print("Two workers (mark: 1.0x):")
        compare(
            scratch,
            {
                "accelerate with DDP": lambda out: isolated([*torchrun, accelerate]),
                "paceline run": lambda out: [*run, f"out={out}", "--", out],
            },
        )


def compare(scratch, commands):
    turns = [
        [step_seconds(each(f"{scratch}/{time.monotonic_ns()}")) for each in commands.values()]
        for _ in range(ROUNDS)
    ]
    for name, times in zip(commands, zip(*turns, strict=True), strict=True):
        ratio = median(times) / median(turn[0] for turn in turns)
        spread = f"{1000 * min(times):.0f}-{1000 * max(times):.0f}"
        print(f"  {name:<22} {1000 * median(times):4.0f} ms ({spread})  {ratio:.2f}x", flush=True)


def step_seconds(command):
    environment = os.environ | KEPT_MEMORY | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return float(re.search(r"step: (\S+) s", done.stdout)[1])


if __name__ == "__main__":
    main()
