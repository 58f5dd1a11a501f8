"""A sparse table behind one server, with one client: Paceline beside PaddlePaddle and torch RPC.

    python -m tests.benchmarks.sparse [--quick]

Every key is pushed once. Then batches of keys are each pulled and pushed, and the clock stops when the last
push is acknowledged. Every measurement is a fresh client and server in a network namespace that has only
`lo`. All read the same keys, the contestants take turns, and medians are printed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from tests.benchmarks.peers import isolated, own_python

DIM, BATCH, LR, ZIPF = 16, 16_384, 0.05, 1.1
PADDLE_PACKAGES = ["paddlepaddle==2.6.2", "numpy<2", "protobuf==4.25.*", "setuptools", "psutil"]
TURN_SECONDS = 600

PADDLE, RPC = "Paddle, row-wise AdaGrad", "torch RPC, AdaGrad"
ROWWISE, ADAGRAD = "Paceline, rowwise_adagrad", "Paceline, adagrad"
LARGE, BUS, BARE = "  with ten times the keys", "  over the bus", "  the bare table, in process"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a smoke test, too small to measure by")
    quick = parser.parse_args().quick
    keys, batches, rounds, seconds = (
        (8 * BATCH, 8, 1, 0.2) if quick else (1_000_000, 256, int(os.environ.get("ROUNDS", 3)), 3.0)
    )
    paddle = [own_python("paddle", PADDLE_PACKAGES), "-m", "tests.benchmarks.sparse_paddle"]
    rpc = [sys.executable, "-m", "tests.benchmarks.sparse_rpc"]
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        small = write_workload(Path(scratch, "small.npz"), keys, batches, seconds)
        large = write_workload(Path(scratch, "large.npz"), 10 * keys, batches, seconds)
        contestants = {
            PADDLE: (paddle, small),
            ROWWISE: (ours("Served('rowwise_adagrad', 'auto')", saves=True), small),
            LARGE: (ours("Served('rowwise_adagrad', 'auto')"), large),
            BUS: (ours("Served('rowwise_adagrad', 'bus')"), small),
            BARE: (ours("Bare()"), small),
            RPC: (rpc, small),
            ADAGRAD: (ours("Served('adagrad', 'auto')"), small),
        }
        print(f"{keys:,} keys, dim {DIM}, batches of {BATCH:,}; {psutil.cpu_count()} cores", flush=True)
        report([{name: turn(name, *each) for name, each in contestants.items()} for _ in range(rounds)])


def report(rounds):
    def figure(name, what):
        return median(results[name][what] for results in rounds)

    print(f"\nPulled and pushed, in M keys/s; median of {len(rounds)}, and the range:")
    print(f"  {'':<30} {'uniform':>20} {f'Zipf {ZIPF}':>20}  bytes for each added key")
    for name in rounds[0]:
        rates = [[results[name][draw] / 1e6 for results in rounds] for draw in ("uniform", "skewed")]
        cells = " ".join(f"{median(each):6.2f} ({min(each):5.2f}-{max(each):5.2f})" for each in rates)
        memory = "" if name in (RPC, BARE) else f"{figure(name, 'bytes'):6.0f}"
        print(f"  {name:<30} {cells} {memory}".rstrip())
    print("\nA checkpoint, with the optimizer's state:")
    for name in (PADDLE, ROWWISE):
        save, load, size = (figure(name, what) for what in ("save", "load", "file_bytes"))
        print(f"  {name:<30} save {save:6.2f} s, load {load:6.2f} s, {size / 1e6:.0f} MB")
    print("\nAgainst the marks:")
    for label, what, above, below, mark in [
        ("keys/s, to Paddle's", "uniform", ROWWISE, PADDLE, 8),
        ("Zipf keys/s, to Paddle's", "skewed", ROWWISE, PADDLE, 6),
        ("over the bus, to Paddle's", "uniform", BUS, PADDLE, 1.5),
        ("keys/s, to torch RPC's", "uniform", ADAGRAD, RPC, 2.5),
        ("keys/s at ten times the keys", "uniform", LARGE, ROWWISE, 0.6),
        ("speed of save, to Paddle's", "save", PADDLE, ROWWISE, 10),
        ("speed of load, to Paddle's", "load", PADDLE, ROWWISE, 4),
    ]:
        ratio = figure(above, what) / figure(below, what)
        print(f"  {label:<30} {ratio:6.2f}x  at least {mark}x: {'met' if ratio >= mark else 'MISSED'}")
    size = figure(ROWWISE, "bytes")
    print(f"  {'bytes a key':<30} {size:6.0f}   at most 130: {'met' if size <= 130 else 'MISSED'}")


def write_workload(path, count, batches, seconds):
    """A file, since the peers' numpy may draw other numbers. `uniform` and `skewed` are places in `keys`."""
    rng = np.random.default_rng(0)
    chances = np.arange(1, count + 1) ** -ZIPF
    np.savez(
        path,
        keys=rng.choice(2**63 - 1, count, replace=False),
        uniform=rng.integers(count, size=(batches, BATCH)),
        skewed=rng.choice(rng.permutation(count), (batches, BATCH), p=chances / chances.sum()),
        gradients=rng.standard_normal((BATCH, DIM), np.float32) / BATCH,  # Paddle multiplies by BATCH.
        seconds=seconds,
    )
    return path


def ours(table, saves=False):
    script = f"from tests.benchmarks.sparse import *\nwith {table} as table: compete(table, {saves})"
    return [sys.executable, "-c", script]


def turn(name, command, workload):
    """The command gets the workload and a folder, where `compete` leaves its figures."""
    with tempfile.TemporaryDirectory(dir=workload.parent) as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(
            isolated([*command, workload, folder]),
            cwd=Path(__file__).parents[2],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(TURN_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.wait():
            output = Path(log.name).read_text(errors="replace")[-3000:]
            sys.exit(f"{name.strip()} failed, or took more than {TURN_SECONDS} s:\n{output}")
        return json.loads(Path(folder, "figures.json").read_text())


def compete(table, saves=False, keys=None, longer=1):
    """One turn, in the client's process. `keys` replace the workload's own; `longer` multiplies its time."""
    workload, folder = np.load(sys.argv[-2]), Path(sys.argv[-1])
    keys, gradients = workload["keys"] if keys is None else keys, workload["gradients"]
    seconds = longer * float(workload["seconds"])
    figures = {"bytes": fill(table, keys, gradients)}
    sample = keys[workload["uniform"][0]]
    before = table.read(sample)
    for draw in ("uniform", "skewed"):
        figures[draw] = rate(table, keys[workload[draw]], gradients, seconds)
    assert (table.read(sample) != before).mean() > 0.99, "the pushes were not applied"
    if saves:
        figures |= save_and_load(table, folder / "checkpoint", sample, len(keys))
    (folder / "figures.json").write_text(json.dumps(figures))


def fill(table, keys, gradients):
    """The server's growth for each key after the first eighth, which warms its kernels and buffers."""
    resident, warm = [], len(keys) // 8
    for part in (keys[:warm], keys[:warm], keys[warm:]):
        for start in range(0, len(part), BATCH):
            batch = part[start : start + BATCH]
            table.pull_and_push(batch, gradients[: len(batch)])
            table.flush()
        resident.append(psutil.Process(table.server_pid).memory_info().rss)
    return (resident[-1] - resident[-2]) / (len(keys) - warm)


def rate(table, batches, gradients, seconds):
    table.pull_and_push(batches[-1], gradients)  # Repeated keys may need a kernel of their own.
    table.flush()
    count, start = 0, time.perf_counter()
    for batch in cycle(batches):
        table.pull_and_push(batch, gradients)
        count += len(batch)
        if time.perf_counter() - start > seconds:
            break
    table.flush()
    return count / (time.perf_counter() - start)


def save_and_load(table, path, sample, rows):
    saved = table.read(sample)
    save = timed(table.save, path)
    table.clear()
    assert table.rows() == 0, "the table was not cleared"
    load = timed(table.load, path)
    assert table.rows() == rows, f"{table.rows():,} of {rows:,} rows were loaded"
    np.testing.assert_allclose(table.read(sample), saved, rtol=1e-4)  # Paddle keeps six digits.
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return {"save": save, "load": load, "file_bytes": size}


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class Served(ExitStack):
    """Each call waits for its answer, so there is never anything to flush."""

    def __init__(self, optimizer, transport):
        import torch

        import paceline

        super().__init__()
        with ExitStack() as stack:
            cluster = stack.enter_context(paceline.LocalCluster(params=1))
            self.client = stack.enter_context(paceline.ParamClient(cluster.url, transport=transport))
            self.client.create_sparse_table("items", dim=DIM, optimizer=optimizer, lr=LR).result()
            (carrier,) = self.client.carriers
            assert (carrier == "Redis streams") == (transport == "bus"), f"the carrier is {carrier}"
            self.push(stack.pop_all())
        (self.server_pid,) = cluster.pids
        self.out = torch.empty(BATCH, DIM)

    def pull_and_push(self, keys, gradients):
        keys = keys.view(np.uint64)
        self.client.pull_sparse("items", keys, out=self.out[: len(keys)]).result()
        self.client.push_sparse_gradient("items", keys, gradients).result()

    def flush(self):
        pass

    def read(self, keys):
        return self.client.pull_sparse("items", keys.view(np.uint64)).result().numpy()

    def rows(self):
        return self.client.stat("items").result().rows

    def save(self, path):
        self.client.save(path).result()

    def clear(self):
        self.client.clear().result()

    def load(self, path):
        self.client.load(path).result()


class Bare(ExitStack):
    """The limit: a shard's table with no client, carrier or server."""

    def __init__(self):
        from paceline.config.table import TableConfig
        from paceline.tables.sparse.gradients import RowGradients
        from paceline.tables.sparse.table import SparseTable

        super().__init__()
        self.table = SparseTable("items", TableConfig(dim=DIM, optimizer="rowwise_adagrad", lr=LR))
        self.pair = RowGradients.of
        self.server_pid, self.out = os.getpid(), np.empty((BATCH, DIM), np.float32)

    def pull_and_push(self, keys, gradients):
        keys = keys.view(np.uint64)
        self.table.pull(keys, "create", self.out[: len(keys)])
        self.table.push(self.pair(keys, gradients))

    def flush(self):
        pass

    def read(self, keys):
        return self.table.pull(keys.view(np.uint64), "zeros")


if __name__ == "__main__":
    main()
