"""`geo` against DistributedDataParallel between two sites, each with one trainer, at 100 Mbit/s each way.

Bytes are those that the link has counted in both directions, data and heartbeats among them. Paceline's time
includes its validations, and DDP's does not.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks.ddp import run_ddp
from tests.benchmarks.sites import bytes_carried, run_across, two_sites
from tests.benchmarks.workload import write_small_job

ROUNDS = int(os.environ.get("ROUNDS", 3))
STEPS, MEGABITS = 200, 100
GEO = ["train.mode=geo", "train.delta_dtype=bfloat16", "train.validate_every=50", f"train.steps={2 * STEPS}"]


def ddp(job):
    with two_sites(MEGABITS) as sites:
        result = run_ddp(job, STEPS, hosts=sites, interface="wan")
        return result["validation"], result["times"][-1], bytes_carried(sites[0]) / STEPS


def geo(job, target):
    with two_sites(MEGABITS) as sites:
        lines = run_across(sites, job, *GEO)
        carried = bytes_carried(sites[0]) / (2 * STEPS)
    reached = next((line for line in lines if line.get("validation_loss", target + 1) <= target), None)
    assert reached, f"geo ended at {lines[-1]['validation_loss']:.4f}, above {target:.4f}"
    return reached["step"], reached["seconds"], carried


def main(data):
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job, turns = write_small_job(Path(scratch), data), []
        for _ in range(ROUNDS):
            peer = ddp(job)
            turns.append((*peer, *geo(job, peer[0])))
    loss, peer_seconds, peer_bytes, steps, seconds, carried = map(median, zip(*turns, strict=True))
    print(f"To DDP's validation loss after {STEPS} steps, {loss:.4f}; median of {ROUNDS} runs:")
    print(f"  DDP  {peer_seconds:5.1f} s  {STEPS} steps  {peer_bytes / 1e3:6,.0f} kB a step")
    print(f"  geo  {seconds:5.1f} s  {steps:.0f} steps  {carried / 1e3:6,.0f} kB a step")
    print(
        f"  {peer_seconds / seconds:.1f}x sooner (mark: 3x), "
        f"{peer_bytes / carried:.0f}x fewer bytes (mark: 50x)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    main(parser.parse_args().data)
