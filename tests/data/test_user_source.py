"""A user's own source."""

import shutil

import pytest

from paceline import InputError, JobError, key
from paceline.data.listing.list_files import check_unchanged, list_files
from paceline.data.order.cursor import counts_at
from tests.data import user_sources
from tests.data.image.samples import KEYS, labels_in, numbers_in, write_folders
from tests.data.samples import plain, read, run, settings, texts_in
from tests.data.table.samples import bags_in

FILE = user_sources.__file__


def batches(name, split="train", **data):
    return [batch for _, batch in run(settings(path=f"{FILE}:{name}", **data), split=split)]


def test_an_epoch_holds_every_record_once():
    texts = texts_in(batches("Squares", source_options={"count": 700}))
    assert sorted(texts) == sorted(f"train {index}" for index in range(700))
    assert read(f"{FILE}:Streams") == [f"{part} {index}" for part in "abc" for index in range(15)]


def test_splits_come_from_the_class_or_from_a_fraction():
    assert read(f"{FILE}:Streams", "test", test=f"{FILE}:Squares")[:2] == ["test 0", "test 1"]
    train, held = (read(f"{FILE}:Squares", split, validation=0.25) for split in ("train", "validation"))
    assert held and sorted(train + held) == sorted(read(f"{FILE}:Squares"))
    assert read(f"{FILE}:Streams", max_samples=17)[-2:] == ["b 0", "b 1"]


def test_it_feeds_tables():
    keys = {"label": "odd", "categorical": "root", "multi_valued": "digits"}
    batch = batches("Squares", kind="table", shuffle=False, **keys)[0]
    assert (batch["labels"][:3].tolist(), batch["keys"][5, 0]) == ([0, 1, 0], key("root", 5))
    assert bags_in(batch)[5] == [[key("digits", 2), key("digits", 5)]]


def test_it_feeds_images_and_only_training_ones_are_augmented(tmp_path):
    write_folders(tmp_path, a=9)
    keys = {**KEYS, "source_options": {"folder": str(tmp_path)}, "shuffle": False}
    train = batches("Pictures", **keys)
    assert (numbers_in(train), labels_in(train)) == (list(range(9)), [0, 1, 2] * 3)
    held = batches("Pictures", "validation", validation=f"{FILE}:Pictures", **keys)
    still = batches("Pictures", crop="center", flip=False, **keys)
    assert list(map(plain, held)) == list(map(plain, still)) != list(map(plain, train))


def test_bad_records_are_counted_with_their_places():
    cursor, _ = run(settings(path=f"{FILE}:Squares", source_options={"bad": 13}))[-1]
    assert counts_at(cursor).faults == [{"file": f"{FILE}:Squares", "row": 14, "reason": "it is unlucky"}]
    first, mended, fault, last = read(f"{FILE}:Lines")
    assert (first, mended, last) == ("plain", "lone \ufffd", "last")
    assert fault["item"] == 3 and "is int, not a dict" in fault["reason"]


def test_an_exception_stops_the_job_and_says_where():
    with pytest.raises(JobError, match=r"Squares failed, at line \d+: KeyError: 'lost'"):
        batches("Squares", source_options={"raises": 35})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"path": f"{FILE}:Square"}, "Did you mean 'Squares'"),
        ({"path": "nowhere.py:Squares"}, "there is no file"),
        ({"path": f"{FILE}:Nothing"}, "define __len__ and __getitem__, or read"),
        ({"path": f"{FILE}:Squares", "text_column": "body"}, "Its columns are: 'text', 'odd'"),
        ({"path": f"{FILE}:Squares", "text_column": "Text"}, "Did you mean 'text'"),
        ({"path": f"{FILE}:Squares", "kind": "image"}, "no column 'image'"),
        ({"path": f"{FILE}:Squares", "source_options": {"count": 0}}, "gives no rows"),
        ({"path": [f"{FILE}:Squares", FILE]}, "make each an entry of `mix`"),
    ],
)
def test_a_mistake_names_its_cause(data, message):
    with pytest.raises(InputError, match=message):
        run(settings(**data))


def test_changed_code_or_a_changed_length_is_refused(tmp_path):
    write_folders(tmp_path, a=9)
    file = shutil.copy(FILE, tmp_path)
    config = settings(path=f"{file}:Pictures", source_options={"folder": str(tmp_path)}, **KEYS)
    listing = list_files(config, "train")
    check_unchanged(listing, config)
    write_folders(tmp_path, 9, a=1)
    list_files(config, "train")  # Makes the source anew, as a restart would.
    with pytest.raises(InputError, match="had 9 records when this run started, and has 10"):
        run(config, listing=listing)
    (tmp_path / "user_sources.py").write_text("import paceline")
    with pytest.raises(InputError, match=r"user_sources\.py had \d+ bytes"):
        check_unchanged(listing, config)
