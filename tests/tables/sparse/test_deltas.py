"""A serving copy that takes a table's deltas equals the table, in a job or standalone."""

from collections import Counter

import numpy as np
import pytest

from paceline.config.table import TableConfig
from paceline.model.served_tables import ServedTables
from paceline.tables.sparse import row_changes, saving
from paceline.wire.row_layout import scores
from tests.tables.sparse.test_table import (
    DIM,
    Sharded,
    keys_of,
    new_table,
    new_universe,
    ones,
    random_gradients,
)

CONFIG = TableConfig(dim=DIM, shrink_decay=0.5, max_rows=4000)


def change(table, rng, universe):
    """Mostly a few rows, so that the tracker goes by its keys, and sometimes many."""
    table.push(random_gradients(rng, universe))
    table.pull(rng.choice(universe, 4), "create")
    for shard, places in table.each(keys := np.unique(rng.choice(universe, 8))):
        shard.assign(own := keys[places][:2].copy(), rng.random((len(own), DIM), np.float32))
        shard.remove(keys[places][2:].copy())
    for shard in table.shards if rng.random() < 0.2 else ():
        shard.shrink(0.06)


def assert_same_rows(served, wanted):
    served = served[np.argsort(served["key"])]
    np.testing.assert_array_equal(served["key"], wanted["key"])
    np.testing.assert_array_equal(served["weights"], wanted["weights"])


def bytes_by_slot(written):
    sizes = Counter()
    for values in written:
        sizes[values.slot] += len(values.data)
    return sizes


@pytest.mark.parametrize("seed", range(3))
def test_a_base_and_its_deltas_are_the_rows_worth_serving(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table, served, universe = Sharded(2, CONFIG), Sharded(3, CONFIG), new_universe(rng)
    table.push(ones(universe[:3000]))
    for turn in range(24):
        change(table, rng, universe)
        save, threshold = str(turn), rng.choice([0, 0.15], p=[0.2, 0.8] if seed else [1, 0])
        has_failed = turn and rng.random() < 0.3
        whole = not turn or (has_failed and rng.random() < 0.5)
        written = {
            each: row_changes.by_partition(each, save, threshold, whole=whole) for each in table.shards
        }
        reader = table.write(tmp_path / save, written.get)
        if has_failed:
            continue
        for shard in table.shards if not turn or rng.random() < 0.8 else ():  # Else the news is lost.
            shard.deltas.confirm(save)
        for shard in served.shards:
            saving.replay(shard, reader)
        rows = table.rows()
        assert_same_rows(served.rows(), worthy := rows[scores(rows) >= threshold])
    assert len(worthy)


@pytest.mark.parametrize("seed", range(3))
def test_a_jobs_delta_applies_to_its_base_and_to_any_checkpoint_since(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table, universe, since, replaced = Sharded(2, CONFIG), new_universe(rng), "", []

    def server_from_a_checkpoint():
        rows = table.rows()
        return ServedTables(lambda _: (rows["key"], rows["weights"]))

    table.push(ones(universe[:3000]))
    servers = [server_from_a_checkpoint()]
    for version in map(str, range(24)):
        change(table, rng, universe)
        table.push(ones(short_lived := rng.integers(2**64, size=3, dtype=np.uint64)))
        servers.append(server_from_a_checkpoint())
        for shard in table.shards:
            shard.remove(short_lived)
        asked = since if rng.random() < 0.9 else "one that the shards never wrote"
        written = {each: row_changes.by_shard(each, version, asked) for each in table.shards}
        changes = row_changes.read_changes(table.write(tmp_path / version, written.get), "t", DIM, range(2))
        if rng.random() < 0.3:
            continue  # Its manifest could not be written.
        replaced.append(bool(len(changes.replaced)))
        for server in servers:
            server.apply("t", changes)
            assert_same_rows(server.store("t").rows, table.rows())
        since, servers = version, servers[:1]
    assert {*replaced} == {True, False}


@pytest.mark.parametrize("rows", [7, 1000], ids=["by marks", "by keys"])
def test_a_delta_holds_only_what_changed(rows):
    table = new_table()
    table.push(ones(np.arange(rows, dtype=np.uint64)))
    list(row_changes.by_partition(table, "base", 0, whole=True))
    table.deltas.confirm("base")
    table.push(ones(keys_of(5, 2000).repeat(4)))
    table.remove(keys_of(6))
    sizes = bytes_by_slot(row_changes.by_partition(table, "delta", 0, whole=False))
    assert sizes == {"served": 2 * (16 + 4 * DIM), "deleted": 8}


def test_a_row_that_a_failed_push_has_made_is_in_the_next_delta(monkeypatch):
    table = new_table()
    table.push(ones(np.arange(1000, dtype=np.uint64)))
    list(row_changes.by_partition(table, "base", 0, whole=True))
    table.deltas.confirm("base")
    monkeypatch.setattr(table, "_update", lambda *_: 1 / 0)  # As a user's rule may.
    with pytest.raises(ZeroDivisionError):
        table.push(ones(keys_of(2000)))
    assert bytes_by_slot(row_changes.by_partition(table, "delta", 0, whole=False))["served"] == 16 + 4 * DIM


def test_a_jobs_shard_that_has_removed_more_rows_than_it_holds_writes_them_all():
    table = new_table()
    table.push(ones(keys_of(1)))
    table.deltas.start_from("loaded", threshold=None)
    for key in range(2, 9):
        table.push(ones(keys_of(key)))
        table.remove(keys_of(key))
    sizes = bytes_by_slot(row_changes.by_shard(table, "next", "loaded"))
    assert sizes == {"replaced": 256, "served": 16 + 4 * DIM, "deleted": 0}
