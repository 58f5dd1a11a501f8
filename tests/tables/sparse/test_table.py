import numpy as np
import pytest

from paceline.base.errors import InputError
from paceline.checkpoint.shard_file import CheckpointReader, write_shard_file
from paceline.config.table import PARTITIONS, TableConfig
from paceline.tables.sparse import saving
from paceline.tables.sparse.gradients import RowGradients, summed
from paceline.tables.sparse.keys import partitions_of, scramble, split
from paceline.tables.sparse.merging import merge
from paceline.tables.sparse.store import TableFull
from paceline.tables.sparse.table import SparseTable
from paceline.wire.messages.model import Stored

DIM = 3


def keys_of(*numbers):
    return np.array(numbers, np.uint64)


def ones(keys, **counts):
    return RowGradients.of(keys, np.ones((len(keys), DIM), np.float32), **counts)


def new_table(**settings):
    return SparseTable("t", TableConfig(dim=DIM, **settings))


class Sharded:
    def __init__(self, count, config):
        self.config, self.shards = config, [SparseTable("t", config, index, count) for index in range(count)]

    def each(self, keys):
        return zip(self.shards, split(keys, len(self.shards)), strict=True)

    def push(self, gradients, draw=0):
        for shard, places in self.each(gradients.keys):
            shard.push(gradients.at(places), draw=draw)

    def pull(self, keys, absent):
        out = np.empty((len(keys), DIM), np.float32)
        for shard, places in self.each(keys):
            out[places] = shard.pull(keys[places], absent)
        return out

    def rows(self):
        rows = np.concatenate([shard.store.rows for shard in self.shards])
        return rows[np.argsort(rows["key"])]

    def write(self, folder, contents):
        files = [
            write_shard_file(str(folder), f"{n}.bin", contents(each)) for n, each in enumerate(self.shards)
        ]
        return CheckpointReader(Stored(folder=str(folder), files=tuple(files)))

    def reloaded(self, folder, count):
        reader, other = self.write(folder, saving.checkpoint), Sharded(count, self.config)
        for shard in other.shards:
            saving.restore(shard, reader, self.shards[0].accessor)
        return other


def random_gradients(rng, universe):
    keys = rng.choice(universe, rng.choice([0, 5, 3000]))
    values = rng.integers(-3, 4, (len(keys), DIM)).astype(np.float32)
    return RowGradients.of(keys, values, clicks=(rng.random(len(keys)) < 0.2).astype(np.float32))


def new_universe(rng):
    return np.concatenate([keys_of(0, 2**64 - 1), rng.integers(2**64, size=9000, dtype=np.uint64)])


@pytest.mark.parametrize("seed", range(4))
def test_a_table_is_a_dict_through_growth_shrinks_and_reloads(tmp_path, seed):
    rng, model = np.random.default_rng(seed), {}
    config = TableConfig(dim=DIM, optimizer="sum", init="zeros", shrink_decay=0.5, max_unseen=2)
    table, universe = Sharded(1, config), new_universe(rng)

    def row(key):
        return model.setdefault(key, {"weights": np.zeros(DIM), "shows": 0, "clicks": 0, "unseen": 0})

    for turn in range(40):
        gradients = random_gradients(rng, universe)
        keys, action = (
            gradients.keys,
            rng.choice(["push", "push", "push", "create", "assign", "shrink", "reload"]),
        )
        if action == "push":
            table.push(gradients)
            for key, values, shows, clicks in zip(keys.tolist(), *gradients[1:], strict=True):
                old = row(key)
                old.update(weights=old["weights"] + values, unseen=0)
                old.update(shows=old["shows"] + shows, clicks=old["clicks"] + clicks)
        elif action == "create":
            table.pull(keys, "create")
            list(map(row, keys.tolist()))
        elif action == "assign":
            for shard, places in table.each(keys):
                shard.assign(keys[places], gradients.values[places])
            for key, values in zip(keys.tolist(), gradients.values, strict=True):
                old = row(key)
                score = 0.1 * (old["shows"] - old["clicks"]) + old["clicks"]
                lacking = max(20 * config.shrink_threshold - score, 0)
                old.update(weights=values, shows=old["shows"] + 10 * lacking, unseen=0)
        elif action == "shrink":
            removed, before = sum(shard.shrink(0.0371) for shard in table.shards), len(model)
            for key, old in list(model.items()):
                old.update(shows=old["shows"] / 2, clicks=old["clicks"] / 2, unseen=old["unseen"] + 1)
                if 0.1 * (old["shows"] - old["clicks"]) + old["clicks"] < 0.0371 or old["unseen"] > 2:
                    del model[key]
            assert removed == before - len(model)
        else:
            table = table.reloaded(tmp_path / str(turn), int(rng.integers(1, 6)))
        expected = [model[key]["weights"] if key in model else np.zeros(DIM) for key in universe.tolist()]
        np.testing.assert_array_equal(table.pull(universe, "zeros"), expected)
        assert table.rows()["key"].tolist() == sorted(model)
    assert table.rows()["shows"].tolist() == [model[key]["shows"] for key in sorted(model)]


@pytest.mark.parametrize(
    "settings", [{"admission": 3}, {"admission": 0.3}, {"admission": 2, "max_rows": 1000}]
)
def test_the_number_of_shards_changes_no_bit(tmp_path, settings):
    rng, config = (
        np.random.default_rng(0),
        TableConfig(dim=DIM, optimizer="adam", shrink_threshold=0.15, **settings),
    )
    one, many, universe = Sharded(1, config), Sharded(3, config), new_universe(rng)
    for turn in range(1, 31):
        gradients = random_gradients(rng, universe)
        one.push(gradients, turn)
        many.push(gradients, turn)
        if turn % 10 == 9:
            for shard in one.shards + many.shards:
                shard.shrink()
            many = many.reloaded(tmp_path / str(turn), 2 + turn // 10)
    fields = ["key", "shows", "clicks", "unseen", "weights", "exp_avg", "exp_avg_sq", "step"]
    assert 500 < len(one.rows()) < len(universe)
    assert all(np.array_equal(one.rows()[field], many.rows()[field]) for field in fields)


def test_a_call_that_is_spread_over_threads_gives_the_same_bits():
    rng, config = np.random.default_rng(0), TableConfig(dim=DIM)
    spread, plain = Sharded(1, config), Sharded(16, config)
    for _ in range(3):
        keys = rng.integers(60_000, size=50_000, dtype=np.uint64)
        gradients = RowGradients.of(keys, rng.standard_normal((len(keys), DIM), np.float32))
        np.testing.assert_array_equal(spread.pull(keys, "initial"), plain.pull(keys, "initial"))
        spread.push(gradients)
        plain.push(gradients)
    for field in spread.rows().dtype.names:
        np.testing.assert_array_equal(spread.rows()[field], plain.rows()[field])


def test_keys_whose_hashes_nearly_agree_keep_their_own_rows():
    pool = np.arange(3_000_000, dtype=np.uint64)
    marks = scramble(pool) & np.uint64(0xFF000000_FFFFFFFF)
    order = np.argsort(marks)
    twins = np.flatnonzero(np.diff(marks[order]) == 0)
    first, second = pool[order[twins]], pool[order[twins + 1]]
    assert len(first)
    table = new_table(optimizer="sum", init="zeros")
    table.push(ones(first))
    assert not table.pull(second, "zeros").any()
    table.push(ones(second).times(2))
    table.remove(first)
    assert (table.pull(second, "zeros") == 2).all()


@pytest.mark.parametrize("count", [0, 1, 500])
def test_repeated_keys_have_the_same_sums_with_numba_and_without(count):
    rng = np.random.default_rng(0)
    keys = rng.integers(40, size=count).astype(np.uint64)
    gradients = RowGradients(keys, *(rng.random((count, *row), np.float32) for row in ((3,), (), ())))
    merged, plain = merge(gradients), summed(gradients)
    assert merged.keys.tolist() == list(dict.fromkeys(keys.tolist()))
    for ours, theirs in zip(merged.at(np.argsort(merged.keys)), plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_allclose(plain.values.sum(0), gradients.values.sum(0), rtol=1e-5)


def test_the_hash_is_frozen_and_spreads_consecutive_keys():
    assert scramble(keys_of(0, 2**64 - 1)).tolist() == [0xE220A8397B1DCDAF, 0xE4D971771B652C20]
    for step in (1, 2**32):
        counts = np.bincount(partitions_of(np.arange(256_000, dtype=np.uint64) * np.uint64(step)))
        assert len(counts) == PARTITIONS and 850 < counts.min() < counts.max() < 1150


@pytest.mark.parametrize(("init", "deviation"), [("uniform", 0.5 / 3**0.5), ("normal", 0.5), ("zeros", 0)])
def test_first_values_depend_on_seed_table_and_key_alone(init, deviation):
    keys, config = np.arange(20_000, dtype=np.uint64), TableConfig(dim=DIM, init=init, init_scale=0.5)
    table = SparseTable("t", config)
    values = table.pull(keys, "initial")
    assert (table.store.count, table.pull(keys, "zeros").any()) == (0, False)
    assert (values.mean(), values.std()) == pytest.approx((0, deviation), abs=0.01)
    np.testing.assert_array_equal(table.pull(keys[::-1].repeat(2), "create")[::-2], values)
    np.testing.assert_array_equal(table.pull(keys, "zeros"), values)
    for other in (SparseTable("u", config), SparseTable("t", config.model_copy(update={"seed": 1}))):
        assert np.array_equal(other.pull(keys, "initial"), values) == (init == "zeros")


def test_admission_by_count():
    table, key = new_table(optimizer="sum", init="zeros", admission=4), keys_of(9)
    table.push(ones(keys_of(9, 9), clicks=np.ones(2, np.float32)))
    table.push(ones(key))
    assert (table.pull(key, "create").any(), table.store.count) == (False, 0)
    table.push(ones(key))
    assert table.pull(key, "zeros").tolist() == [[1] * DIM]
    assert table.store.rows[["shows", "clicks"]].tolist() == [(4, 2)]
    assert table.candidates.count == 0


def test_admission_by_chance_gives_each_show_its_chance():
    table, keys = new_table(admission=0.2), np.arange(20_000, dtype=np.uint64)
    table.push(ones(keys))
    assert table.store.count / len(keys) == pytest.approx(0.2, abs=0.02)
    table.push(ones(keys, shows=np.full(len(keys), 3, np.float32)))
    assert table.store.count / len(keys) == pytest.approx(1 - 0.8**4, abs=0.02)


def test_max_rows_evicts_the_coldest():
    table, hot = new_table(max_rows=5120), np.arange(1000, dtype=np.uint64)
    table.push(ones(hot, clicks=np.ones(1000, np.float32)))
    for start in range(1000, 50_000, 7000):
        table.push(ones(np.arange(start, start + 7000, dtype=np.uint64)))
        assert 4800 <= table.store.count <= 5120
    assert (table.store.find(hot) >= 0).all()
    assert table.evicted == 50_000 - table.store.count


@pytest.mark.parametrize("admission", [1, 2])
def test_a_refused_push_changes_nothing(admission):
    table, keys = new_table(max_bytes=10_000, admission=admission), np.arange(1000, dtype=np.uint64)
    table.push(ones(keys[:10].repeat(2)))
    before = [bytes(values.data) for values in saving.checkpoint(table)]
    with pytest.raises(TableFull, match="share of max_bytes is 10,000"):
        table.push(ones(keys))
    with pytest.raises(InputError, match="not finite"):
        table.push(ones(keys_of(1, 1, 500)).times(3e38))
    assert [bytes(values.data) for values in saving.checkpoint(table)] == before
