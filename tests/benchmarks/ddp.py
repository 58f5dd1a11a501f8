"""The peer of every mode: two ranks of DistributedDataParallel on gloo, with their batches in memory."""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext

import psutil

from tests.benchmarks.workload import plain_parts

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_ddp(job, steps, environment=None, hosts=((), ()), interface=LOOPBACK):
    """When each step ended, and the last loss. `hosts` are the commands that put each rank in its place."""
    rendezvous = job.parent / f"rendezvous-{time.monotonic_ns()}"
    environment = os.environ | (environment or {}) | {"GLOO_SOCKET_IFNAME": interface}
    ranks = [
        subprocess.Popen(
            [*host, sys.executable, "-m", __spec__.name, job, rendezvous, str(rank), str(steps)],
            env=environment | {"LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, host in enumerate(hosts)
    ]
    one, other = (json.loads(rank.communicate(timeout=900)[0]) for rank in ranks)
    return one | {"loss": (one["loss"] + other["loss"]) / 2}


def take_steps(job, rendezvous, rank, steps):
    import torch

    from paceline import Loader
    from paceline.config.load import load_job

    recipe, bare, optimizer, batches = plain_parts(job, rank, steps)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(
        bare, gradient_as_bucket_view=True, forward_sync_buffers=False
    )
    start, times, losses = time.monotonic(), [], []
    each = len(batches) // steps
    for number, batch in enumerate(batches, 1):
        with model.no_sync() if number % each else nullcontext():
            loss = recipe.loss(model, batch)
            (loss / each).backward()
        losses.append(loss.detach())
        if number % each:
            continue
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.monotonic() - start)
    result = {
        "times": times,
        "loss": float(sum(losses[-each:])) / each,
        "memory": psutil.Process().memory_full_info().pss,
    }
    torch.distributed.destroy_process_group()
    if (settings := load_job(job)).data.has_split("validation"):
        with Loader.from_job(job, split="validation") as loader, torch.no_grad():
            held_out = [loader.get_batch() for _ in range(settings.train.validation_batches)]
            total = sum(recipe.loss(bare.eval(), each).item() * recipe.weight(each) for each in held_out)
            result["validation"] = total / sum(map(recipe.weight, held_out))
    print(json.dumps(result))


if __name__ == "__main__":
    take_steps(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
