"""The sequence of batches: complete, well mixed, shared out evenly, and resumable at every position."""

import gzip
import hashlib
import json
import random
from collections import Counter

import pytest
import zstandard

from paceline.base.errors import InputError
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import list_files
from paceline.data.order.batch_cutter import RankShare
from paceline.data.order.cursor import counts_at
from paceline.data.order.lanes import Lanes
from paceline.data.order.plan import Plan
from paceline.data.pipeline import encode_chunk
from tests.data.samples import (
    as_csv,
    as_json,
    as_jsonl,
    as_parquet,
    as_text,
    documents,
    plain,
    run,
    settings,
    texts_in,
    write,
)

SOURCES = {
    "txt": as_text,
    "txt.gz": lambda texts: gzip.compress(as_text(texts)),
    "jsonl": lambda texts: as_jsonl(texts[:9]) + b"bad\n" + as_jsonl(texts[9:]),
    "jsonl.zst": lambda texts: zstandard.compress(as_jsonl(texts)),
    "json": as_json,
    "csv": as_csv,
    "tsv.gz": lambda texts: gzip.compress(as_csv(texts, "\t")),
    "parquet": lambda texts: as_parquet(texts, 15),
}
SMALL = {"max_length": 600, "batch_size": 3, "buffer_size": 17}


def batches_of(items):
    return [batch for _, batch in items]


def assert_restores_everywhere(config, lanes):
    listing = {**list_files(config, "train"), "lanes": lanes}
    whole = [(cursor, plain(batch)) for cursor, batch in run(config, listing=listing, epochs=2)]
    assert len(whole) > 15
    for position, (cursor, _) in enumerate(whole, 1):
        saved = json.loads(json.dumps(cursor))
        resumed = run(config, listing=listing, cursor=saved, epochs=2, most=None if position % 9 == 0 else 3)
        expected = whole[position:] if position % 9 == 0 else whole[position : position + 3]
        assert [(cursor, plain(batch)) for cursor, batch in resumed] == expected


@pytest.mark.parametrize("suffix", SOURCES)
def test_every_source_restores_at_every_position(tmp_path, suffix):
    for name in "ab":
        write(tmp_path / f"{name}.{suffix}", SOURCES[suffix](documents(60, name, words=32)))
    assert_restores_everywhere(settings(path=str(tmp_path), **SMALL), lanes=2)


@pytest.mark.parametrize(
    "keys",
    [{"shuffle": False}, {"shuffle": "window"}, {"packing": "concat"}, {"packing": "pad", "drop_last": True}],
    ids=str,
)
def test_every_order_and_packing_restores_at_every_position(tmp_path, keys):
    path = write(tmp_path / "a.jsonl", as_jsonl(documents(90, words=40)))
    assert_restores_everywhere(settings(path=path, validation=0.1, **SMALL, **keys), lanes=1)


def test_a_mix_restores_at_every_position(tmp_path):
    mix = [
        {"path": write(tmp_path / "a.jsonl", SOURCES["jsonl"](documents(80, "a", words=32))), "weight": 3},
        {"path": write(tmp_path / "b.parquet", as_parquet(documents(12, "b"), 4)), "weight": 2},
        {"preset": "dummy", "max_samples": 20},
    ]
    assert_restores_everywhere(settings(mix=mix, **SMALL), lanes=2)


def test_each_epoch_holds_every_record_once_in_a_new_seeded_order(tmp_path):
    texts = [text for suffix in SOURCES for text in documents(300, suffix)]
    for suffix, writer in SOURCES.items():
        write(tmp_path / f"a.{suffix}", writer(documents(300, suffix)))
    config = settings(path=str(tmp_path), max_length=256, buffer_size=100)
    listing = {**list_files(config, "train"), "lanes": 4}
    items = run(config, listing=listing, epochs=2)
    first, second = (
        texts_in(batch for cursor, batch in items if cursor["epoch"] == epoch) for epoch in (0, 1)
    )
    assert sorted(first) == sorted(second) == sorted(texts)
    assert first != second
    assert first != texts_in(batches_of(run(config, 1, listing=listing)))
    assert counts_at(items[-1][0]).skipped == 1


def test_the_order_is_frozen(tmp_path):
    """Saved positions mean nothing once this changes: raise the cursor's version with it."""
    path = write(
        tmp_path / "a.jsonl", as_jsonl([f"record {index} " * (index % 7 + 1) for index in range(3000)])
    )
    order = texts_in(batches_of(run(settings(path=path, buffer_size=500), seed=7)))
    assert hashlib.sha256("".join(order).encode()).hexdigest()[:12] == "42e5e651dff4"


def test_without_a_shuffle_files_and_records_keep_their_order(tmp_path):
    for day in (10, 2):
        write(tmp_path / f"day_{day}.txt", as_text(documents(300, f"day{day}-")))
    texts = documents(300, "day2-") + documents(300, "day10-")
    keys = {"path": str(tmp_path), "packing": "pad", "buffer_size": 50}
    assert texts_in(batches_of(run(settings(shuffle=False, **keys)))) == texts
    windowed = texts_in(batches_of(run(settings(shuffle="window", **keys))))
    assert windowed != texts
    assert all(set(windowed[at : at + 50]) == set(texts[at : at + 50]) for at in range(0, 600, 50))


@pytest.mark.parametrize("form", ["one file", "one csv", "gzip files"])
def test_data_sorted_by_class_is_mixed_from_start_to_end(tmp_path, form):
    classes = [documents(1500, letter) for letter in "abcdefgh"]
    if form == "gzip files":
        for texts in classes:
            write(tmp_path / f"{texts[0][0]}.jsonl.gz", gzip.compress(as_jsonl(texts)))
    else:
        name, writer = ("a.csv", as_csv) if form == "one csv" else ("a.jsonl", as_jsonl)
        write(tmp_path / name, writer([text for texts in classes for text in texts]))
    config = settings(path=str(tmp_path), packing="pad", max_length=200, batch_size=64, buffer_size=500)
    seen = [len({text[0] for text in texts_in([batch])}) for batch in batches_of(run(config))]
    assert sum(seen) / len(seen) > 7


def test_a_mix_draws_by_weight_and_reports_its_shares(tmp_path):
    mix = [
        {"path": write(tmp_path / "a.txt", as_text(documents(900, "a", words=20))), "weight": 3},
        {"path": write(tmp_path / "b.csv", b"body\n" + b"b\n" * 99 + b"b,bad\n"), "text_column": "body"},
    ]
    items = run(settings(mix=mix, buffer_size=200))
    drawn = Counter(text[0] for text in texts_in(batches_of(items)))
    report = counts_at(items[-1][0])
    assert drawn["a"] == 900
    assert drawn["b"] == pytest.approx(300, abs=15)
    assert list(report.report()["mix_shares"].values()) == pytest.approx([0.75, 0.25], abs=0.01)
    assert report.skipped == 1


def test_a_mix_is_validated_on_each_record_once_and_refuses_an_empty_source(tmp_path):
    paths = [write(tmp_path / f"{n}.txt", as_text(documents(n, f"{n}-"))) for n in (5, 300)]
    config = settings(mix=[{"path": path, "validation": path} for path in paths], buffer_size=64)
    seen = texts_in(batches_of(run(config, split="validation")))
    assert sorted(seen) == sorted(documents(5, "5-") + documents(300, "300-"))
    with pytest.raises(InputError, match=r"5\.txt has no records"):
        run(settings(mix=[{"path": paths[0], "min_length": 999}, {"path": paths[1]}]))


@pytest.mark.parametrize(
    ("records", "ranks", "batch_size"), [(8, 2, 2), (8, 3, 2), (13, 4, 3), (50, 3, 4), (7, 2, 1)]
)
def test_ranks_get_equal_counts_and_no_record_twice(tmp_path, records, ranks, batch_size):
    write(tmp_path / "a.txt", as_text(documents(3, "a")))
    write(tmp_path / "b.txt", as_text(documents(records - 3, "b")))
    config = settings(path=str(tmp_path), packing="pad", batch_size=batch_size, buffer_size=5)
    shares = [run(config, shard=RankShare(rank, ranks)) for rank in range(ranks)]
    seen = [text for share in shares for text in texts_in(batches_of(share))]
    assert len({json.dumps([cursor for cursor, _ in share]) for share in shares}) == 1
    assert all(1 <= len(batch["labels"]) <= batch_size for share in shares for batch in batches_of(share))
    assert len(seen) == len(set(seen)) == (records if batch_size > 1 else records - records % ranks)


def test_a_position_restores_under_another_number_of_ranks(tmp_path):
    config = settings(
        path=write(tmp_path / "a.txt", as_text(documents(100))), packing="pad", batch_size=4, buffer_size=30
    )
    before = [run(config, shard=RankShare(rank, 2), most=5) for rank in range(2)]
    after = [run(config, shard=RankShare(rank, 3), cursor=before[0][-1][0]) for rank in range(3)]
    assert sorted(text for share in before + after for text in texts_in(batches_of(share))) == sorted(
        documents(100)
    )


def test_the_last_batch_is_short_unless_it_is_dropped(tmp_path):
    keys = {"path": write(tmp_path / "a.txt", as_text(documents(10))), "packing": "pad", "batch_size": 4}
    for drop_last, sizes in [(False, [4, 4, 2]), (True, [4, 4])]:
        batches = batches_of(run(settings(drop_last=drop_last, **keys), epochs=2))
        assert [len(batch["labels"]) for batch in batches] == sizes * 2
    with pytest.raises(InputError, match="too short for one batch of 11"):
        run(settings(**{**keys, "batch_size": 11}, drop_last=True), epochs=None)


def test_bad_records_are_logged_or_stop_the_job(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", as_jsonl(documents(5)) + b"bad\n")
    run(settings(path=path), epochs=2)
    assert caplog.text.count(f"{path}, line 6") == 1
    with pytest.raises(InputError, match=r"bad record in .*a\.jsonl, line 6"):
        run(settings(path=path, on_bad_record="stop"))
    with pytest.raises(InputError, match=r"most of the train records are bad \(6 of 11\)"):
        run(settings(path=write(tmp_path / "b.jsonl", as_jsonl(documents(5)) + b"bad\n" * 6)))


@pytest.mark.parametrize("seed", range(5))
def test_results_in_any_order_from_any_reader_give_the_same_cuts(tmp_path, seed):
    for suffix in ("jsonl", "txt.gz", "parquet"):
        write(tmp_path / f"a.{suffix}", SOURCES[suffix](documents(150, suffix)))
    config, rng = settings(path=str(tmp_path), **SMALL), random.Random(seed)
    listing = {**list_files(config, "train"), "lanes": 3}
    readers, encoder = [Lanes(config, 0, listing) for _ in range(2)], kind_of(config).encoder()
    plan, asked, cursors = Plan(config, listing, epochs=2), [], []
    while not plan.finished:
        asked += plan.issue(rng.randint(1, 6))
        task = rng.choice(asked[-8:])
        chunk, after = rng.choice(readers).read(task.epoch, task.lane, task.state)
        if rng.random() < 0.7:
            plan.on_read(task.number, after)
        if rng.random() < 0.7:
            rows, counts = encode_chunk(encoder, chunk)
            plan.on_encoded(task.number, len(rows), counts)
        cursors += [cut.cursor for cut in iter(plan.cut, None)]
    assert cursors == [cursor for cursor, _ in run(config, listing=listing, epochs=2)]
