import gzip
import json
import os
from pathlib import Path

import msgpack
import pytest

from paceline import Loader
from paceline.base.errors import InputError
from paceline.data.listing.list_files import check_unchanged, list_files
from paceline.data.preflight import check_data
from paceline.data.text.vocabulary import load_vocabulary
from tests.data.samples import as_jsonl, as_parquet, as_text, documents, read, run, settings, texts_in, write

TEXTS = documents(400)


def test_folders_globs_lists_and_comma_lists_in_natural_order(tmp_path):
    folder = tmp_path / "odd [1], name"
    for name in ("day_10.txt", "day_2.txt", "sub/day_1.txt", "README.md", ".hidden.txt", "plot.png"):
        write(folder / name, name.encode())
    assert read(folder) == ["day_2.txt", "day_10.txt", "sub/day_1.txt"]
    assert read(f"{folder}/**/day_1*.txt") == ["day_10.txt", "sub/day_1.txt"]
    assert read([folder / "day_10.txt", folder / "README.md"]) == ["day_10.txt", "README.md"]
    commas = settings(path="day_10.txt, sub").anchored(folder)
    assert read(commas.path) == ["day_10.txt", "sub/day_1.txt"]
    assert commas.anchored(tmp_path) == commas


@pytest.mark.parametrize(
    "data", [as_jsonl(TEXTS), gzip.compress(as_jsonl(TEXTS)), as_parquet(TEXTS)], ids=len
)
def test_max_samples_is_the_first_records_in_every_epoch(tmp_path, data):
    write(tmp_path / "a", data)
    write(tmp_path / "b.jsonl", b'{"never": "looked at"}')
    config = settings(path=str(tmp_path), max_samples=150, min_length=30, max_length=200)
    wanted = [text for text in TEXTS if len(text) >= 30][:150]
    assert sorted(texts_in(batch for _, batch in run(config, epochs=2))) == sorted(wanted * 2)


def test_held_out_fractions_divide_the_records(tmp_path):
    path = write(tmp_path / "a.txt", as_text(documents(3000)))
    train, validation, test = (
        read(path, split, validation=0.1, test=0.2) for split in ("train", "validation", "test")
    )
    assert sorted(train + validation + test) == sorted(documents(3000))
    assert (len(validation), len(test)) == (pytest.approx(300, abs=50), pytest.approx(600, abs=70))


def test_a_listing_is_plain_data_and_shows_what_changed(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.txt", as_text(documents(2000, name)))
    load_vocabulary("bytes").save(tmp_path / "tokenizer")
    config = settings(path=f"{tmp_path}/*.txt", tokenizer=tmp_path / "tokenizer")
    listing = list_files(config, "train")
    assert json.loads(json.dumps(listing)) == msgpack.unpackb(msgpack.packb(listing)) == listing

    os.utime(tmp_path / "a.txt", (0, 0))
    write(tmp_path / "new.txt", b"new")
    check_unchanged(listing, config)

    write(tmp_path / "a.txt", (tmp_path / "a.txt").read_bytes().replace(b"a1234 ", b"A1234 "))
    (tmp_path / "b.txt").unlink()
    spec = tmp_path / "tokenizer/tokenizer.json"
    spec.write_text(spec.read_text().replace('"use_regex": false', '"use_regex": true'))
    with pytest.raises(
        InputError, match=r"(?s)a\.txt has other contents.*b\.txt.*tokenizer .* changed"
    ) as raised:
        check_data(settings(path="unused"), 0, {"train": listing})
    assert "c.txt" not in str(raised.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "absent.txt"}, r"absent\.txt does not exist"),
        ({"path": "*.csv"}, "no file matches"),
        ({"tokenizer": "absent.json"}, "there is no tokenizer at"),
        ({"tokenizer": "a.jsonl.json"}, "is not a tokenizer.json"),
        ({"tokenizer": "no such id"}, "cannot find the tokenizer 'no such id'"),
        ({"file_type": "jsnl"}, "Did you mean 'jsonl'"),
        ({"batch_size": 1000}, "too short for one batch of 1000"),
        ({"validation": "empty.txt"}, "the validation data gives no rows"),
        ({"messages_column": "text"}, "has no chat template"),
    ],
)
def test_the_check_names_a_mistake(tmp_path, keys, message):
    write(tmp_path / "a.jsonl", as_jsonl(TEXTS))
    write(tmp_path / "a.jsonl.json", b"{}")
    write(tmp_path / "empty.txt", b"")
    check_data(settings(path="a.jsonl", validation=0.1).anchored(tmp_path), 0)
    with pytest.raises(InputError, match=message):
        check_data(settings(**{"path": "a.jsonl", **keys}).anchored(tmp_path), 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "no data is named"),
        ({"path": "a", "preset": "c4"}, "path and preset are both set"),
        ({"preset": "wikitxt"}, "Did you mean 'wikitext'"),
        ({"path": "a", "validation": 10}, "fraction between 0 and 1"),
        ({"path": "a", "shuffle": "yes"}, 'true, false or "window"'),
        ({"path": "a", "prompt_column": "p"}, "go together"),
        ({"path": "a", "messages_column": "m", "packing": "concat"}, "would split conversations"),
        ({"mix": [{"path": "a", "wieght": 2}]}, "Did you mean 'weight'"),
    ],
)
def test_wrong_settings_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        settings(**keys)


def test_the_fingerprint_follows_settings_and_seed_but_not_locations(tmp_path):
    config = settings(mix=[{"path": "a.txt", "weight": 2}, {"preset": "dummy"}], tokenizer="t.json")
    here, there = config.anchored(tmp_path / "here"), config.anchored(tmp_path / "there")
    assert settings(**here.model_dump(mode="json", exclude_none=True)) == here
    assert here.result_settings()["mix.0.path"] != there.result_settings()["mix.0.path"]
    assert here.fingerprint(0) == there.fingerprint(0) != here.fingerprint(1)
    assert here.fingerprint(0) != here.model_copy(update={"packing": "pad"}).fingerprint(0)


def test_a_file_that_links_lead_to_is_read_once(tmp_path):
    write(tmp_path / "2026/a.txt", b"one")
    (tmp_path / "latest").symlink_to("2026")
    (tmp_path / "b.txt").symlink_to("2026/a.txt")
    (tmp_path / "2026/loop").symlink_to(tmp_path)
    assert read(tmp_path) == read(f"{tmp_path}/*/a.txt") == ["one"]


def test_a_loaders_state_notices_an_edit_deep_in_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.data.listing.fingerprints._WHOLE_UP_TO", 1000)
    path = Path(write(tmp_path / "large.txt", b"some words\n\n" * 2_000_000))
    state = Loader(path).state_dict()
    os.utime(path, (0, 0))
    Loader(path).load_state_dict(state)
    with path.open("r+b") as file:
        file.seek(12 * 1_060_001)
        file.write(b"S")
    with pytest.raises(InputError, match="saved for other data"):
        Loader(path).load_state_dict(state)

    monkeypatch.setattr("paceline.data.listing.change_detection.MOST_LOCAL_BYTES", 1000)
    state = Loader(path).state_dict()
    os.utime(path, (0, 0))
    with pytest.raises(InputError, match="too large to compare whole"):
        Loader(path).load_state_dict(state)
    Loader(path, trust_samples=True).load_state_dict(state)
