"""A bare table of dim 16 under `rowwise_adagrad`: its size in 16 bits, and its rate on disk."""

import multiprocessing
import statistics
import time

import numpy as np
import psutil

from paceline.config.table import TableConfig
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.table import SparseTable

KEYS, BATCH = 4_000_000, 16_384


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(settings):
    rng, values = np.random.default_rng(0), np.full((BATCH, 16), 0.01, np.float32)
    names = rng.integers(2**63, size=KEYS, dtype=np.uint64)
    by_rank = rng.permutation(names)  # So the order of arrival says nothing of how hot a key is.
    chances = np.cumsum(np.arange(1, KEYS + 1) ** -1.1)
    batches = [by_rank[chances.searchsorted(rng.random(BATCH) * chances[-1])] for _ in range(400)]

    def step(table, keys):
        table.pull(keys, "create")
        table.push(RowGradients.of(keys, values[: len(keys)]))

    step(SparseTable("warm", TableConfig(dim=16, **settings)), names[:BATCH])
    table, before = SparseTable("t", TableConfig(dim=16, **settings)), private_bytes()
    for start in range(0, KEYS, BATCH):
        step(table, names[start : start + BATCH])
    size, times = private_bytes() - before, []
    for keys in batches:
        began = time.perf_counter()
        step(table, keys)
        times.append(time.perf_counter() - began)
    return size / KEYS, 200 * BATCH / sum(times[200:]) / 1e6


if __name__ == "__main__":
    kinds = {
        "float32": {},
        "float16": {"dtype": "float16"},
        "a quarter in memory": {"memory_bytes": KEYS * 105 // 4},
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(measure, [*kinds.values()] * 3, chunksize=1)
    medians = [[statistics.median(each) for each in zip(*runs[at::3], strict=True)] for at in range(3)]
    for name, (size, rate) in zip(kinds, medians, strict=True):
        print(f"{name:<20} {size:5.1f} bytes a key, {rate:5.1f} M keys/s: {rate / medians[0][1]:.2f}x")
    print("The marks are 75 bytes in float16, and 0.5x with a quarter in memory.")
