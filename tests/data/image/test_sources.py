"""Class folders and LSUN databases, from their listing to batches."""

import shutil
from collections import Counter

import fsspec
import numpy as np
import pytest

from paceline import Loader
from paceline.base.errors import InputError
from paceline.data.image import lsun
from paceline.data.image.scan import class_names
from paceline.data.listing.list_files import check_unchanged, list_files
from paceline.data.order.cursor import counts_at
from tests.data.image.samples import (
    KEYS,
    labels_in,
    numbered,
    numbers_in,
    pixels_of,
    saved,
    scene,
    undecodable,
    write_database,
    write_folders,
)
from tests.data.samples import run, settings, write


def batches(path, seed=0, split="train", epochs=1, **data):
    config = settings(path=path, **KEYS | data)
    return [batch for _, batch in run(config, seed, split=split, epochs=epochs)]


def labelled(found):
    return dict(zip(numbers_in(found), labels_in(found), strict=True))


def test_a_batch_is_float_pixels_with_labels(tmp_path):
    write(tmp_path / "a" / "black.png", saved(numbered(0).point(lambda _: 0)))
    write(tmp_path / "b" / "white.png", saved(numbered(0).point(lambda _: 255)))
    for channels in (1, 3):
        (batch,) = batches(tmp_path, shuffle=False, channels=channels)
        assert (batch["images"].dtype, batch["images"].shape) == (np.float32, (2, channels, 6, 6))
        assert (batch["labels"].dtype, batch["labels"].tolist()) == (np.int64, [0, 1])
        assert [np.unique(image).tolist() for image in batch["images"]] == [[-1], [1]]


@pytest.mark.parametrize("file_type", [None, "folder", "imagenet"])
def test_folders_are_searched_to_any_depth_and_the_bytes_decide_the_format(tmp_path, file_type, caplog):
    names = ["cat/2.png", "cat/10.JPEG", "cat/deep/er/x.Png", "dog/caf\udce9.jpg", "loose.png", "dog/._x.png"]
    for number, name in enumerate(names):
        write(tmp_path / name, saved(numbered(number)))
    write(tmp_path / "cat" / "notes.txt", b"not a picture")
    write(tmp_path / ".cache" / "x.png", saved(numbered(9)))
    found = batches(tmp_path, shuffle=False, file_type=file_type)
    assert (numbers_in(found), labels_in(found)) == ([0, 1, 2, 3], [0, 0, 0, 1])
    assert "leaving out 1 pictures in no class folder" in caplog.text


def test_globs_lists_flat_folders_and_urls_are_sources(tmp_path):
    write_folders(tmp_path, ant=2, bee=2, bug=1)
    assert labelled(batches(f"{tmp_path}/b*/*.png")) == {2: 0, 3: 0, 4: 1}
    assert labelled(batches([tmp_path / "bug", tmp_path / "ant"])) == {0: 0, 1: 0, 4: 1}
    assert labelled(batches(tmp_path / "ant", validation=tmp_path / "bug", split="validation")) == {4: 0}
    assert labelled(batches(tmp_path / "bee" / "3.png")) == {3: 0}
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    assert labelled(batches(f"memory://{tmp_path.name}")) == {0: 0, 1: 0, 2: 1, 3: 1, 4: 2}
    assert labelled(batches(f"memory://{tmp_path.name}/b*/*.png")) == {2: 0, 3: 0, 4: 1}
    assert labelled(batches(f"file://{tmp_path}/bee/3.png")) == {3: 0}


def test_a_class_has_one_label_in_every_split_and_entry(tmp_path):
    write_folders(tmp_path / "a", ant=1, cow=1)
    write_folders(tmp_path / "b", 2, bee=1, cow=1)
    write_folders(tmp_path / "v", 4, cow=1)
    mix = {"mix": [{"path": tmp_path / "a"}, {"path": tmp_path / "b"}], "validation": tmp_path / "v"}
    assert class_names(settings(**KEYS, **mix)) == ["ant", "bee", "cow"]
    assert labelled(batches(None, **mix)) == {0: 0, 1: 2, 2: 1, 3: 2}
    assert labelled(batches(None, split="validation", **mix)) == {4: 2}
    assert labelled(batches(tmp_path / "a", classes=["cow", "ant"])) == {0: 1, 1: 0}
    assert labelled(batches(tmp_path / "a", classes=["cow"])) == {1: 0}


def test_crops_and_flips_follow_the_seed_and_spare_validation(tmp_path):
    for index in range(40):
        write(tmp_path / f"{index}.png", saved(numbered(0)))

    def squares(**data):
        found = batches(tmp_path, batch_size=40, shuffle=False, validation=tmp_path, **data)
        return pixels_of(np.concatenate([batch["images"] for batch in found]))

    first = squares(epochs=2)
    assert (squares(epochs=2) == first).all()
    assert len(np.unique(np.concatenate([first, squares(seed=1)]), axis=0)) > 100
    assert 25 < (first[:, 1, 0, 0] > first[:, 1, 0, -1]).sum() < 55
    unflipped = squares(flip=False)
    assert (unflipped[:, 1, 0, 0] < unflipped[:, 1, 0, -1]).all()
    assert len(np.unique([*squares(split="validation"), *squares(crop="center", flip=False)], axis=0)) == 1


def test_a_shuffle_mixes_classes_even_in_a_small_window(tmp_path):
    classes = write_folders(tmp_path, **{f"c{index:02}": 12 for index in range(20)})
    found = batches(tmp_path, batch_size=16, buffer_size=16, epochs=2)
    first, second = numbers_in(found)[:240], numbers_in(found)[240:]
    assert sorted(first) == sorted(second) == sorted(classes)
    assert first != second
    assert np.mean([len(set(batch["labels"])) for batch in found]) > 8  # A perfect shuffle gives 11.


def test_balancing_repeats_small_classes_and_leaks_nothing_into_validation(tmp_path):
    classes = write_folders(tmp_path, big=60, mid=25, small=4)
    found = batches(tmp_path, balance_classes=True)
    assert Counter(labels_in(found)) == {0: 60, 1: 60, 2: 60}
    times = Counter(numbers_in(found))
    assert {name: {times[n] for n in classes if classes[n] == name} for name in classes.values()} == {
        "big": {1},
        "mid": {2, 3},
        "small": {15},
    }
    train = numbers_in(batches(tmp_path, balance_classes=True, validation=0.3))
    held = numbers_in(batches(tmp_path, validation=0.3, split="validation", shuffle=False))
    assert held and sorted([*set(train), *held]) == sorted(classes)


def test_max_samples_takes_the_first_pictures(tmp_path):
    write_folders(tmp_path, a=10, b=10)
    assert sorted(numbers_in(batches(tmp_path, max_samples=13))) == list(range(13))


def test_a_phones_heic_is_not_left_out_unseen(tmp_path):
    write_folders(tmp_path, a=12)
    write(tmp_path / "a/IMG_1.HEIC", b"\0\0\0\x18ftypheic" + bytes(100))
    with pytest.raises(InputError, match=r"IMG_1\.HEIC: HEIC cannot be read; convert"):
        batches(tmp_path, on_bad_record="stop")


def test_bad_pictures_are_counted_by_name(tmp_path):
    write_folders(tmp_path, a=12)
    jpeg = saved(scene(), "JPEG")
    bad = {"half.jpg": jpeg[:-300], "empty.png": b"", "page.jpg": b"<html>", "late.jpg": undecodable()}
    for name, data in {**bad, "large.png": bytes(20_000)}.items():
        write(tmp_path / "a" / name, data)
    found = run(settings(path=tmp_path, max_record_bytes=10_000, **KEYS))
    counts = counts_at(found[-1][0])
    assert sorted(numbers_in(batch for _, batch in found)) == list(range(12))
    assert (counts.records, counts.skipped) == (17, 5)
    reasons = dict(fault["reason"].split(": ", 1) for fault in counts.faults)
    assert reasons.keys() == {f"a/{name}" for name in [*bad, "large.png"]}
    assert "cut short" in reasons["a/half.jpg"] and "over 10,000 bytes" in reasons["a/large.png"]
    with pytest.raises(InputError, match=r"bad record in .*a/empty\.png"):
        batches(tmp_path, on_bad_record="stop")
    for index in range(10):
        write(tmp_path / "a" / f"late{index}.jpg", undecodable())
    with pytest.raises(InputError, match="most of the train records are bad"):
        batches(tmp_path, batch_size=64)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "4.png").rename(folder / "9.png"),
        lambda folder: (folder / "4.png").unlink(),
        lambda folder: shutil.copy(folder / "4.png", folder / "9.png"),
        lambda folder: (folder / "4.png").write_bytes(b"other"),
        shutil.rmtree,
    ],
    ids=["renamed", "removed", "added", "rewritten", "class removed"],
)
def test_a_folder_that_changed_is_refused(tmp_path, change):
    write_folders(tmp_path, a=3, b=3)
    config = settings(path=tmp_path, **KEYS)
    listing, state = list_files(config, "train"), Loader(tmp_path, **KEYS).state_dict()
    check_unchanged(listing, config)
    change(tmp_path / "b")
    for attempt in (
        lambda listing: check_unchanged(listing, config),
        lambda listing: run(config, listing=listing),
    ):
        with pytest.raises(InputError, match=r"pictures in .*/b are not those that this run started with"):
            attempt(listing)
    with pytest.raises(InputError, match="saved for other data"):
        Loader(tmp_path, **KEYS).load_state_dict(state)


def test_a_run_ignores_a_new_class_and_a_state_fits_a_copy_of_its_folder(tmp_path):
    write_folders(tmp_path / "here", b=3, c=3)
    config = settings(path=tmp_path / "here", **KEYS)
    listing, state = list_files(config, "train"), Loader(tmp_path / "here", **KEYS).state_dict()
    Loader(shutil.copytree(tmp_path / "here", tmp_path / "there"), **KEYS).load_state_dict(state)
    write_folders(tmp_path / "here", 6, a=2)
    check_unchanged(listing, config)
    assert sorted(labels_in(batch for _, batch in run(config, listing=listing))) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"path": "."}, r"are splits \(train, val\), not classes"),
        ({"path": "notes"}, "holds no pictures"),
        ({"path": "nowhere"}, "does not exist"),
        ({"validation": "val", "split": "validation"}, "has the class 'owl', which the training data lacks"),
        ({"split": "test"}, "there is no test data"),
        ({"classes": ["cats"]}, "Did you mean 'cat'"),
        ({"file_type": "csv"}, "Choose from: arrow, feather, folder"),
        ({"file_type": "lsun"}, "holds no database for train"),
        ({"balance_classes": True, "shuffle": False}, "needs shuffle = true"),
        ({"crop_size": 9}, "does not fit in load_size"),
        ({"kind": "text"}, 'goes with kind = "image"'),
    ],
)
def test_a_mistake_names_its_cause(tmp_path, monkeypatch, data, message):
    write_folders(tmp_path / "train", cat=1, dog=1)
    write_folders(tmp_path / "val", cat=1, owl=1)
    write(tmp_path / "notes" / "a.txt", b"")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        batches(**{"path": "train", **data})


@pytest.fixture
def databases(tmp_path, monkeypatch):
    monkeypatch.setattr(lsun, "_KEYS_KEPT", 4)
    write_database(tmp_path / "bedroom_train_lmdb", range(30))
    write_database(tmp_path / "church_outdoor_train_lmdb", range(30, 50))
    write_database(tmp_path / "church_outdoor_val_lmdb", range(50, 55))
    return tmp_path


def test_lsun_takes_classes_and_splits_from_the_names(databases):
    assert class_names(settings(path=databases, **KEYS)) == ["bedroom", "church_outdoor"]
    found = batches(databases)
    assert sorted(numbers_in(found)) == list(range(50))
    assert labelled(found) == {number: int(number >= 30) for number in range(50)}
    validation = batches(databases, validation=databases, split="validation", file_type="lsun")
    assert labelled(validation) == dict.fromkeys(range(50, 55), 1)
    assert labelled(batches(databases / "church_outdoor_val_lmdb")) == dict.fromkeys(range(50, 55), 0)
    assert labelled(batches(databases, classes=["bedroom"])) == dict.fromkeys(range(30), 0)


def test_lsun_needs_no_lock_file(databases):
    for lock in databases.glob("*/lock.mdb"):
        lock.unlink()
    assert len(numbers_in(batches(databases))) == 50
    assert not list(databases.glob("*/lock.mdb"))


@pytest.mark.parametrize("kept", [0, 100, 0.5])
def test_a_cut_database_is_an_error(databases, kept):
    file = databases / "bedroom_train_lmdb" / "data.mdb"
    data = file.read_bytes()
    file.write_bytes(data[: int(len(data) * kept) if isinstance(kept, float) else kept])
    with pytest.raises(InputError, match="bedroom_train_lmdb is cut short"):
        batches(databases)


@pytest.mark.parametrize("numbers", [range(29), range(100, 130)], ids=["fewer", "others"])
def test_a_database_that_changed_is_refused(tmp_path, numbers):
    write_database(tmp_path / "bedroom_train_lmdb", range(30))
    config = settings(path=tmp_path, **KEYS)
    listing = list_files(config, "train")
    check_unchanged(listing, config)
    shutil.rmtree(tmp_path / "bedroom_train_lmdb")
    write_database(tmp_path / "bedroom_train_lmdb", numbers)
    for attempt in (
        lambda listing: check_unchanged(listing, config),
        lambda listing: run(config, listing=listing),
    ):
        with pytest.raises(InputError, match="bedroom_train_lmdb is not what this run started with"):
            attempt(listing)
