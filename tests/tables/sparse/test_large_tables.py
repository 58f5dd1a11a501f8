"""Rows in 16 bits, rows on disk, and FTRL."""

import numpy as np
import pytest

from paceline.config.table import TableConfig
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.keys import partitions_of
from paceline.tables.sparse.table import SparseTable


def table_of(shard=0, shards=1, **settings):
    return SparseTable("t", TableConfig.parse({"dim": 15, **settings}), shard, shards)


def pushes(count, size, keys):
    rng = np.random.default_rng(0)
    for _ in range(count):
        drawn = (rng.zipf(1.05, size) % keys).astype(np.uint64)
        yield RowGradients.of(drawn, rng.standard_normal((size, 15), np.float32))


def test_updates_far_below_float16s_precision_add_up():
    table, keys = table_of(optimizer="sum", dtype="float16"), np.arange(100, dtype=np.uint64)
    table.assign(keys, np.ones((100, 15), np.float32))
    for _ in range(500):
        table.push(RowGradients.of(keys, np.full((100, 15), 1e-4, np.float32)))
    assert table.pull(keys, "zeros").mean() == pytest.approx(1.05, abs=1e-3)


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam", "ftrl"])
def test_float16_rows_are_close_to_float32_and_the_same_on_any_number_of_shards(optimizer):
    wide, half = (table_of(optimizer=optimizer, dtype=each) for each in ("float32", "float16"))
    part = table_of(1, 2, optimizer=optimizer, dtype="float16")
    for draw, gradients in enumerate(pushes(10, 300, 200)):
        wide.push(gradients)
        half.push(gradients, draw=draw)
        part.push(gradients.at(np.flatnonzero(partitions_of(gradients.keys) % 2)), draw=draw)
    keys = part.store.rows["key"].copy()
    assert np.array_equal(part.pull(keys, "zeros"), half.pull(keys, "zeros"))
    assert half.pull(keys, "zeros") == pytest.approx(wide.pull(keys, "zeros"), abs=2e-3)


def test_rows_on_disk_have_the_same_bits_and_hot_ones_come_into_memory():
    tables = plain, spilt = (
        table_of(shrink_threshold=0.15),
        table_of(shrink_threshold=0.15, memory_bytes=4 << 20),
    )
    late = RowGradients.of(np.full(50, 2**40, np.uint64), np.ones((50, 15), np.float32))
    for table in tables:
        for number, gradients in enumerate(pushes(14, 30_000, 10**6)):
            table.push(gradients)
            if number == 7:
                assert table.shrink()
        table.push(late)
    assert spilt.bytes > 2 * spilt.config.memory_bytes
    keys = plain.store.rows["key"].copy()
    assert np.array_equal(plain.pull(keys, "zeros"), spilt.pull(keys, "zeros"))
    for _ in range(5):
        spilt.push(late)
    assert (
        spilt.store.find(late.keys[:1])[0] * spilt.store.row_bytes
        < 4 << 20
        < plain.store.find(late.keys[:1])[0] * 88
    )


def test_ftrl_is_the_papers():
    alpha, beta, l1, l2 = 0.1, 1.0, 0.5, 0.2
    table = table_of(optimizer="ftrl", init="zeros", lr=alpha, eps=beta, l1=l1, l2=l2)
    key, (weights, z, n) = np.zeros(1, np.uint64), np.zeros((3, 1, 15))
    for gradient in np.random.default_rng(0).standard_normal((6, 1, 15), np.float32) / 2:
        table.push(RowGradients.of(key, gradient))
        z += gradient - (np.sqrt(n + gradient**2) - np.sqrt(n)) / alpha * weights
        n += gradient**2
        weights = np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2))
    assert table.pull(key, "zeros") == pytest.approx(weights, abs=1e-6)
    assert 0 < np.count_nonzero(table.pull(key, "zeros")) < 15
