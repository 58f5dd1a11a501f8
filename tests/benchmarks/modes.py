"""What each mode's freedom costs in loss: Tiny Shakespeare, for equal tokens. Nothing here is timed."""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks.workload import write_small_job
from tests.system.harness import Results, paceline

STEPS = 800
SETTINGS = {
    "sync": [],
    "async": ["train.mode=async"],
    "geo": ["train.mode=geo"],
    "geo, DiLoCo in 16 bits": ["train.mode=geo", "train.outer=nesterov", "train.delta_dtype=bfloat16"],
}
AT_A_HIGH_RATE = {name: [*SETTINGS[name], "optimizer.lr=0.003"] for name in ("sync", "async")}


def compare(data, settings, title):
    print(f"Validation loss after {STEPS} steps {title}:")
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job, losses = write_small_job(Path(scratch), data), []
        for number, (name, overrides) in enumerate(settings.items()):
            out = job.parent / f"run-{number}"
            common = [f"out={out}", f"train.steps={STEPS}", f"train.validate_every={STEPS}"]
            paceline("run", job, *common, "train.validation_batches=200", *overrides, timeout=1800)
            run = Results(out)
            losses.append(run.summary["validation"]["loss"])
            change, tokens = losses[-1] / losses[0] - 1, run.metrics[-1]["tokens"]
            print(f"  {name:<24} {losses[-1]:.4f}  {change:+.1%}  {tokens:,} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    compare(parser.parse_args().data, SETTINGS, "at a rate of 0.001 (mark: within 5% of sync's)")
    compare(parser.parse_args().data, AT_A_HIGH_RATE, "at a rate of 0.003 (mark: within 3% of sync's)")
