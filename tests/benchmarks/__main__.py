"""Runs the benchmarks one after another: `python -m tests.benchmarks --data DIR [NAME…]`."""

import argparse
import subprocess
import sys
from pathlib import Path

import psutil

DATA_NEEDED = {
    "step": None,
    "allreduce": None,
    "overlap": None,
    "script": None,
    "checks": None,
    "chunked_loss": None,
    "modes": "tinyshakespeare",
    "slow_link": "tinyshakespeare",
    "faults": None,
    "start": None,
    "text": ".",
    "conversations": "sotu",
    "images": "clothing",
    "sparse": None,
    "larger_tables": None,
    "serving": "movielens",
    "ctr": "movielens",
    "channel": None,
    "watch": None,
    "crowd": None,
    "large": None,
}


def processor_seconds():
    """Those that the work has had, and those that it waited for while the host ran other machines."""
    times = psutil.cpu_times()
    return times.user + times.system, getattr(times, "steal", 0.0)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="see docs/performance.md")
parser.add_argument(
    "names", nargs="*", default=list(DATA_NEEDED), metavar="NAME", help=", ".join(DATA_NEEDED)
)
options = parser.parse_args()
if unknown := set(options.names) - DATA_NEEDED.keys():
    parser.error(f"there is no benchmark named {unknown.pop()}")

failed = []
for name in options.names:
    print(f"\n== {name}", flush=True)
    data = DATA_NEEDED[name] and options.data / DATA_NEEDED[name]
    if data and not data.is_dir():
        print(f"It needs the folder {data}; set DATA, as docs/performance.md describes.")
        failed.append(name)
        continue
    before = processor_seconds()
    command = [sys.executable, "-m", f"tests.benchmarks.{name}", *(["--data", data] if data else [])]
    if subprocess.run(command, check=False).returncode:
        failed.append(name)
        continue
    used, withheld = (now - then for now, then in zip(processor_seconds(), before, strict=True))
    print(f"The host withheld {withheld / (used + withheld):.0%} of the processor time that this asked for.")
if failed:
    sys.exit(f"\nThese did not finish: {', '.join(failed)}")
