"""Pictures get their right labels from folders, tables, archives and shards, or a refusal."""

import shutil

import pytest

from paceline import Loader
from paceline.base.errors import InputError
from tests.data.image.samples import KEYS, labels_in, numbers_in, write_folders, write_parquet, write_shard
from tests.data.samples import write


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels(path, **keys):
    """By each picture's number."""
    batches = list(Loader(path, **KEYS, **keys))
    return dict(zip(numbers_in(batches), labels_in(batches), strict=True))


@pytest.mark.parametrize(
    ("name", "data", "keys", "expected"),
    [
        ("d/metadata.csv", b"file_name,label\r\n0.png,owl\r\n1.png,ant\r\n", {}, {0: 1, 1: 0}),
        (
            "d/metadata.jsonl",
            b'{"file_name": "0.png", "label": 7}\n{"file_name": "1.png", "label": 2}',
            {},
            {0: 7, 1: 2},
        ),
        ("d/notes.csv", b"id;breed\n0;owl\n1;ant\n", {"label": "breed"}, {0: 1, 1: 0}),
        ("labels.csv", b"\xef\xbb\xbfpath,class\nd\\0.png,owl\n./d/1.png,ant\n", {"path": "."}, {0: 1, 1: 0}),
        ("a.csv", b"d/1.png,4\n", {"path": "a.csv", "header": False, "image_column": 0, "label": 1}, {1: 4}),
        ("d/labels.csv", b",shot,label\n0,1.png,7\n1,0.png,2\n", {}, {0: 2, 1: 7}),
        ("d/labels.csv", b"id,shot,label\n0,1.png,7\n1,0.png,2\n", {}, {0: 2, 1: 7}),
        ("d/labels.csv", b",shot,label\n0,1,7\n1,0,2\n", {}, {0: 2, 1: 7}),
        ("d/labels.csv", b"filename, label\n1.png, 7\n0.png, 2\n", {}, {0: 2, 1: 7}),
        (
            "d/a.txt",
            b"1.png 7\n0.png 2\n",
            {"path": "d/a.txt", "header": False, "image_column": 0, "label": 1},
            {0: 2, 1: 7},
        ),
        ("d/metadata.csv", b"file_name,label\n0.png,NA\n1.png,EU\n", {"classes": ["NA", "EU"]}, {0: 0, 1: 1}),
        ("d/0.txt", b"the class of 1.png", {}, {0: 0, 1: 0}),
        ("d/metadata.csv", b"file_name,text\n0.png,an owl\n1.png,an ant\n", {}, {0: 0, 1: 0}),
    ],
)
def test_labels_come_from_a_table(tmp_path, name, data, keys, expected):
    write_folders(tmp_path, d=2)
    write(tmp_path / name, data)
    assert labels(**{"path": "d", **keys}) == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("d/labels.csv", b"id,shot,label\n0,1,7\n1,0,2\n", "choose among 'id', 'shot' in image_column"),
        ("d/labels.csv", b",shot,label\n0,1.jpg,7\n1,0.jpg,2\n", "seems to hold labels"),
        ("d/metadata.csv", b"file_name,label\n0.jpg,7\n", "seems to hold labels"),
        ("d/labels.csv", b"id,place_id\n0,7\n1,8\n", r"in `label` \('place_id'\)"),
        ("d/labels.csv", b"file,bird_name\n0.png,owl\n", r"in `label` \('bird_name'\)"),
        ("d/_classes.csv", b"filename, ant, owl\n0.png, 1, 0\n1.png, 0, 1\n", "in `label` .*ant.*owl"),
        ("d/labels.txt", b"7\n2\n", "seems to hold labels"),
        ("d/dataset.json", b'{"labels": [["0.png", 7], ["1.png", 2]]}', "seems to hold labels"),
        ("d/0.cls", b"7", "seems to hold labels"),
        ("dLabels.csv", b"id,label\n0,7\n1,2\n", "seems to hold labels"),
    ],
)
def test_pictures_do_not_all_get_one_class_while_labels_lie_unread(tmp_path, name, data, message):
    write_folders(tmp_path, d=2)
    write(tmp_path / name, data)
    with pytest.raises(InputError, match=message):
        labels("d")
    assert labels("d", labels=False) == {0: 0, 1: 0}


def test_a_table_for_training_names_the_pictures_for_training(tmp_path):
    write_folders(tmp_path, train=2)
    write_folders(tmp_path, test=2)
    write(tmp_path / "test/0.png", b"not this one")
    write(tmp_path / "trainLabels.csv", b"id,label\n0,7\n1,2\n")
    assert labels("trainLabels.csv") == {0: 7, 1: 2}


@pytest.mark.parametrize("missing", ["NA", "NaN", "?", "null", "None"])
def test_a_word_for_a_missing_label_is_no_class(tmp_path, missing):
    write_folders(tmp_path, d=3)
    write(tmp_path / "d/metadata.csv", f"file_name,label\n0.png,10\n1.png,{missing}\n2.png,2\n".encode())
    assert labels("d") == {0: 10, 2: 2}
    assert labels(write_parquet(tmp_path / "a.parquet", 3, label=["owl", missing, "ant"])) == {0: 1, 2: 0}


def test_a_table_holds_pictures_out_by_its_split_column(tmp_path):
    write_folders(tmp_path, d=4)
    rows = b"0.png,ant,train\n1.png,owl,valid\n2.png,owl,train\n3.png,ant,test\n"
    write(tmp_path / "d/metadata.csv", b"file_name,label,data set\n" + rows)
    assert labels("d") == {0: 0, 2: 1}
    assert labels("d", labels=False) == {0: 0, 2: 0}
    assert labels("d", split_column="data set", validation_split="valid", split="validation") == {1: 1}
    assert labels(write_parquet(tmp_path / "a.parquet", 2, label=[4, 5], split=["test", "train"])) == {1: 5}
    write(tmp_path / "d/metadata.csv", b"file_name,split\n0.png,train\n1.png,test\n2.png,test\n3.png,train\n")
    assert labels("d", labels=False) == {0: 0, 3: 0}


def test_a_tar_file_with_a_table_is_read_like_a_folder(tmp_path):
    write_folders(tmp_path, d=20)
    rows = "".join(f"{number}.png,{number % 3}\n" for number in range(20))
    write(tmp_path / "d/metadata.csv", f"file_name,label\n{rows}".encode())
    assert labels(shutil.make_archive("a", "tar", "d")) == {number: number % 3 for number in range(20)}
    with pytest.raises(InputError, match="unpack"):
        labels(shutil.make_archive("a", "gztar", "d"))


def test_a_picture_with_no_label_and_a_label_with_no_picture_are_bad_records(tmp_path):
    write_folders(tmp_path, d=12)
    rows = "".join(f"{number}.png,{number % 2}\n" for number in range(10))
    write(tmp_path / "d/metadata.csv", f"file_name,label\n{rows}10.png,\ngone.png,1\n".encode())
    loader = Loader("d", **KEYS)
    assert sorted(numbers_in(loader)) == list(range(10))
    reasons = sorted(fault["reason"].partition(":")[0] for fault in loader.report()["bad_records"])
    assert reasons == ["10.png", "11.png", "gone.png"]


def test_a_changed_label_refuses_a_state(tmp_path):
    write_folders(tmp_path, d=2)
    write(tmp_path / "d/metadata.csv", b"file_name,label\n0.png,a\n1.png,b\n")
    state = Loader("d", **KEYS).state_dict()
    write(tmp_path / "d/metadata.csv", b"file_name,label\n0.png,b\n1.png,a\n")
    with pytest.raises(InputError, match="other data"):
        Loader("d", **KEYS).load_state_dict(state)


@pytest.mark.parametrize("form", [None, "zip", "tar"])
def test_a_folder_that_only_wraps_the_classes_is_entered(tmp_path, form):
    write_folders(tmp_path / "d/pets/images", ant=1, owl=2)
    assert labels(shutil.make_archive("a", form, "d") if form else "d") == {0: 0, 1: 1, 2: 1}


def test_held_out_folders_within_path_are_left_out(tmp_path):
    write_folders(tmp_path / "d/fit", ant=1, owl=1)
    write_folders(tmp_path / "d/kept", 2, owl=1)
    assert labels("d", validation="d/kept") == {0: 0, 1: 1}
    assert labels("d", validation="d/kept", split="validation") == {2: 1}
    write_folders(tmp_path / "d/fit", 3, owl=1)
    with pytest.raises(InputError, match="held out for validation or test too"):
        labels("d/fit", validation="d/fit/owl/3.png")


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test", "extra"),
        ("seg_train", "seg_test"),
        ("ant/train", "ant/val", "owl/train"),
        ("ant", "owl", "val"),
        ("TrainPics/ant", "TestPics/ant"),
        ("trainA", "trainB", "testA"),
        ("train/ant", "holdout/ant"),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    write_folders(tmp_path / "d", **dict.fromkeys(folders, 1))
    with pytest.raises(InputError, match="are splits"):
        labels("d")


def test_a_class_may_be_called_train(tmp_path):
    write_folders(tmp_path / "d", bus=1, train=1)
    assert labels("d") == {0: 0, 1: 1}


def test_validation_pictures_with_no_classes_are_refused(tmp_path):
    write_folders(tmp_path / "d", ant=1, owl=1)
    write_folders(tmp_path, 2, loose=1)
    with pytest.raises(InputError, match="has no class folders"):
        labels("d", validation="loose", split="validation")


def test_shards_and_tables_of_pictures(tmp_path):
    write_shard(tmp_path / "s-00.tar", [3, 1])
    write_shard(tmp_path / "s-01.tar", [2], 2)
    assert labels("s-{00..01}.tar") == labels("s-*.tar") == labels(".") == {0: 3, 1: 1, 2: 2}
    assert labels(write_shard(tmp_path / "a.tar.gz", [{"label": "owl"}, {"label": "ant"}])) == {0: 1, 1: 0}
    named = write_parquet(tmp_path / "a.parquet", 2, label=["owl", "ant"])
    held = write_parquet(tmp_path / "b.parquet", 1, label=["owl"])
    assert labels(named) == {0: 1, 1: 0}
    assert labels(named, validation=held, split="validation") == {0: 1}
    assert labels(write_parquet(tmp_path / "c.parquet", 4, label=[5, -1, 2, 2])) == {0: 5, 2: 2, 3: 2}


def test_a_label_under_another_name_must_be_chosen(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", 2, fine_label=[4, 5], coarse_label=[0, 1])
    with pytest.raises(InputError, match="'fine_label', 'coarse_label'"):
        labels(path)
    assert labels(path, label="fine_label") == {0: 4, 1: 5}
    assert labels_in(Loader(path, **KEYS, labels=False)) == [0, 0]


def test_any_other_column_or_key_may_be_the_label(tmp_path):
    table = write_parquet(tmp_path / "a.parquet", 2, digit=[4, 5], caption=["four", "five"])
    shard = write_shard(tmp_path / "a.tar", [{"digit": 4, "url": "a"}, {"digit": 5, "url": "b"}])
    for path in (table, shard):
        with pytest.raises(InputError, match=r"in `label` \('digit'\)"):
            labels(path)
        assert labels(path, label="digit") == {0: 4, 1: 5}


def test_a_file_with_no_labels_is_refused_beside_those_that_have_them(tmp_path):
    shards = [write_shard(tmp_path / "a.tar", [3, 1]), write_shard(tmp_path / "b.tar", [{}], 2)]
    tables = [
        write_parquet(tmp_path / "a.parquet", 2, label=[3, 1]),
        write_parquet(tmp_path / "b.parquet", 1),
    ]
    for labelled, bare in (shards, tables):
        for keys in (
            {"path": [labelled, bare]},
            {"path": [bare, labelled]},
            {"path": None, "mix": [{"path": bare}, {"path": labelled}]},
            {"path": labelled, "validation": bare, "split": "validation"},
        ):
            with pytest.raises(InputError, match=r"has no labels|has none|has no column 'label'"):
                labels(**keys)
