"""What is held out is not trained on, or the key that decides is named."""

import datasets
import fsspec
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from paceline.base.errors import InputError
from paceline.data.counting import read_in_order
from paceline.data.listing.list_files import list_files
from paceline.data.splits.names import divide_repository
from tests.data.misreading.tables import table
from tests.data.samples import as_jsonl, read, settings, write


def folder_of(root, *names):
    """Files whose one record is their own name."""
    for name in names:
        write(root / name, as_jsonl([name]))
    return str(root)


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl", "dev.jsonl"],
        ["train/0.jsonl", "validation/0.jsonl"],
        ["wiki.train.jsonl", "wiki.valid.jsonl"],
        ["train-00000-of-00001.jsonl", "test-00000-of-00001.jsonl"],
        ["split=train/0.jsonl", "split=test/0.jsonl"],
        ["corpus.jsonl", "test.jsonl"],
        ["part0.jsonl", "news.valid.jsonl"],
        ["train.jsonl", "holdout.jsonl", "held_out.jsonl", "test (2).jsonl"],
        ["train.jsonl", "tests.jsonl", "validate.jsonl"],
        ["NetTrain+.jsonl", "NetTest+.jsonl"],
        ["a_trainset.jsonl", "a_testset.jsonl"],
        ["train/a.jsonl", "train/test.jsonl"],
    ],
)
@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
def test_files_that_are_named_as_held_out_are_not_trained_on(tmp_path, names, pattern):
    assert read(folder_of(tmp_path / "d", *names) + pattern) == names[:1]


def with_splits(column, splits):
    return pyarrow.table({"text": [f"row {at}" for at in range(len(splits))], column: splits}).to_pandas()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda frame, path: frame.to_csv(path, index=False)),
        ("a.jsonl.gz", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("a.parquet", lambda frame, path: frame.to_parquet(path)),
        ("a.xlsx", lambda frame, path: frame.to_excel(path, index=False)),
    ],
)
@pytest.mark.parametrize(
    ("column", "words"), [("split", "train val test"), ("Usage", "Training Dev PrivateTest")]
)
def test_records_that_a_column_holds_out_are_not_trained_on(tmp_path, name, save, column, words):
    train, validation, test = words.split()
    save(with_splits(column, [train, validation, test, "extra", train]), path := str(tmp_path / name))
    assert read(path) == ["row 0", "row 3", "row 4"]
    assert sorted(read(path, validation=0.5) + read(path, "validation", validation=0.5)) == read(path)
    keys = {"split_column": column, "split": train, "validation_split": validation, "test_split": test}
    config = settings(path=path, **keys)
    found = [read_in_order(config, list_files(config, each)) for each in ("train", "validation", "test")]
    assert [next(each)[1].records for each in found] == [["row 0", "row 4"], ["row 1"], ["row 2"]]
    assert len(read(path, split_column=False)) == 5


def test_held_out_records_at_the_end_of_a_long_file_are_not_trained_on(tmp_path):
    with_splits("set", ["train"] * 20_000 + ["test"] * 9).to_csv(path := str(tmp_path / "a.csv"), index=False)
    assert len(read(path)) == 20_000


def test_a_column_that_only_looks_like_splits_changes_nothing(tmp_path):
    assert len(read(write(tmp_path / "a.csv", b"text,phase\na,design\nb,build\nc,test\n"))) == 3
    assert len(read(write(tmp_path / "test.csv", b"text,split\na,test\nb,test\n"))) == 2
    path = write(tmp_path / "b.csv", b"y,x,split\n0,1,train\n1,2,test\n")
    assert table(path, label="y", numeric=["x"], categorical=["split"])[0] == [0, 1]
    assert table(path, label="y", numeric=["x"])[0] == [0]
    with pytest.raises(InputError, match="plain text, which has no columns"):
        read(write(tmp_path / "c.txt", b"some words"), split_column="split")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train_val_split.csv", b"text,split\na,train\nb,val\n"),
        ("long.csv", b"text,split\n" + b"a" * 400_000 + b",train\nb,test\n"),
        ("blank.csv", b"text,split\n" + b"a,\n" * 5000 + b"b,test\n"),
        ("sparse.jsonl", b'{"text": "a"}\n{"text": "b", "split": "test"}\n'),
        ("suffixes.csv", b"text,split\na,train_sft\nb,test_sft\n"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_split_column_is_found_however_it_begins(tmp_path, name, data):
    assert {text[0] for text in read(write(tmp_path / name, data))} == {"a"}


def test_a_split_column_that_holds_nothing_out_is_refused(tmp_path):
    path = write(tmp_path / "a.csv", b"text,time,subset\na,1,dev_forums\nb,2,news\n")
    assert read(path) == ["a", "b"]
    with pytest.raises(InputError, match="Say what to hold out"):
        read(path, split_column="time")
    mix, keys = [{"path": path}, {"preset": "dummy"}], {"split_column": "time", "validation_split": "2"}
    with pytest.raises(InputError, match="would hold nothing out"):
        read(mix=mix, **keys)
    assert read(split="validation", mix=[mix[0], mix[1] | {"split_column": False}], **keys)[0] == "b"
    assert read(split="validation", mix=[mix[0] | keys], validation=0.5) == ["b"]


def test_a_partition_may_be_the_split_column(tmp_path):
    path, keys = folder_of(tmp_path, "split=train/0.jsonl", "split=val/0.jsonl"), {"validation_split": "val"}
    found = [read(path, each, split_column="split", **keys) for each in ("train", "validation")]
    assert found == [["split=train/0.jsonl"], ["split=val/0.jsonl"]]


@pytest.mark.parametrize("pattern", ["**/*.jsonl", "*", "**", ".old/*"])
def test_a_glob_at_a_url_finds_what_it_does_on_a_disk(tmp_path, pattern):
    folder = folder_of(tmp_path / "d", "a.jsonl", "._a.jsonl", ".old/a.jsonl", "more/b.jsonl")
    fsspec.filesystem("memory").put(folder, f"/{tmp_path.name}", recursive=True)
    assert read(f"memory://{tmp_path.name}/{pattern}") == read(f"{folder}/{pattern}")


def test_a_file_with_no_header_has_its_folds_in_column_0(tmp_path):
    keys = {"header": False, "text_column": 1, "split_column": 0, "validation_split": "2"}
    path = write(tmp_path / "a.csv", b"1,a\n2,b\n3,c\n")
    assert (read(path, **keys), read(path, "validation", **keys)) == (["a", "c"], ["b"])


def test_a_name_that_only_mentions_a_split_is_data(tmp_path):
    names = ["blood test.jsonl", "contest.jsonl", "the train.jsonl", "tides.jsonl"]
    assert read(folder_of(tmp_path / "d", *names)) == names


@pytest.mark.parametrize("names", [["wine.data", "wine.test"], ["deu.train", "deu.testa", "deu.testb"]])
def test_a_suffix_may_name_the_split(tmp_path, names):
    assert read(folder_of(tmp_path / "d", *names)) == names[:1]


@pytest.mark.parametrize("name", ["news_test.jsonl", "test_tiny.jsonl", "newsDev.jsonl"])
def test_a_name_that_may_be_held_out_needs_a_decision(tmp_path, name):
    root = folder_of(tmp_path / "d", "news.jsonl", name)
    with pytest.raises(InputError, match=f"{name} in .* may be held out.*`test`"):
        read(root)
    assert read(root, test=f"{root}/{name}") == ["news.jsonl"]
    assert sorted(read([root, f"{root}/{name}"])) == sorted(["news.jsonl", name])


def test_among_many_documents_such_a_word_is_a_topic(tmp_path):
    names = ["ants.txt", "bees.txt", "crash_test.txt", "owls.txt", "tides.txt"]
    for name in names:
        write(tmp_path / name, name.encode())
    assert read(tmp_path) == names


def test_a_file_url_is_the_file_that_it_names(tmp_path):
    root = folder_of(tmp_path / "d", "a.jsonl", "b.jsonl")
    assert read(root, validation=f"file://{root}/b.jsonl") == ["a.jsonl"]
    assert read(f"file://{root}", validation=f"{root}/b.jsonl") == ["a.jsonl"]


def test_what_an_earlier_save_left_behind_is_not_read(tmp_path):
    old, new = (datasets.Dataset.from_dict({"text": texts}) for texts in (["a", "b"], ["c"]))
    datasets.DatasetDict(train=old, more=old).save_to_disk(tmp_path, num_shards={"train": 2, "more": 1})
    datasets.DatasetDict(train=new).save_to_disk(tmp_path)
    assert read(tmp_path) == read(tmp_path / "train") == ["c"]
    (tmp_path / "train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(InputError, match=r"lists data-00000-of-00001\.arrow, which is missing"):
        read(tmp_path)


def test_validation_files_within_path_are_left_out_by_any_name(tmp_path):
    root = folder_of(tmp_path / "d", "a.jsonl", "b.jsonl", "more/c.jsonl")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "d/b.jsonl")
    keys = {"validation": tmp_path / "link.jsonl", "test": f"{root}/more"}
    assert read(root, **keys) == read(f"{root}/**/*.jsonl", **keys) == ["a.jsonl"]
    with pytest.raises(InputError, match="leaves nothing to train on"):
        read(f"{root}/a.jsonl", validation=root)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl", "extra.jsonl"],
        ["train/a.jsonl", "test/a.jsonl", "other.jsonl"],
        ["my_train_file.jsonl", "eval.jsonl", "val1.jsonl", "contest.jsonl"],
        ["data/a.jsonl", "data/licenses.jsonl"],
        ["a.jsonl", "test.jsonl"],
    ],
)
def test_a_repository_is_divided_as_datasets_does_it(tmp_path, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    root = folder_of(tmp_path / "d", *names)
    theirs = DataFilesDict.from_patterns(get_data_patterns(root), base_path=root)
    expected = {
        str(split): sorted(path[len(root) + 1 :] for path in paths) for split, paths in theirs.items()
    }
    assert {split: sorted(paths) for split, paths in divide_repository(names).items()} == expected
