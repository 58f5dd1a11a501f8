"""Splits, labels, columns and encodings are read rightly, or refused with the key that decides."""

import codecs
import io
import json
import re
import tarfile
import zipfile

import datasets
import fsspec
import numpy as np
import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer

from paceline import Dataset, Loader
from paceline.base.errors import InputError
from paceline.data.counting import read_in_order
from paceline.data.listing import list_files
from paceline.data.split_names import divide_repository
from paceline.data.vocabulary import load_vocabulary
from tests.data.samples import as_csv, as_jsonl, documents, read, settings, texts_in, write

TABLE = {"kind": "table", "numeric_transform": "none", "shuffle": False, "batch_size": 100}


def folder_of(root, *names):
    """Files whose one record is their own name."""
    for name in names:
        write(root / name, as_jsonl([name]))
    return str(root)


def table(path, **keys):
    batch = Loader(path, **TABLE, **keys).get_batch()
    return batch["labels"].tolist(), batch["numeric"].tolist()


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


def test_labels_are_right_or_refused(tmp_path):
    keys = {"label": "y", "numeric": "x", "positive": ["yes"]}
    path = write(tmp_path / "a.csv", b"y,x\n" + b"yes,1\nno,2\n" * 9 + b",3\n")
    assert table(path, **keys)[0] == [1, 0] * 9
    other = write(tmp_path / "b.csv", b"y,x\nyes.,1\nno.,2\n")
    with pytest.raises(InputError, match=r"matches no label of the test data, which holds: 'yes\.' \(1\)"):
        table(path, **keys, test=other, split="test")


@pytest.mark.parametrize(
    ("one", "zero", "decimal"), [("1e0", "0e0", "."), ("1.000e+00", "0.0", "."), ("1,0", "0,0", ",")]
)
def test_a_label_is_the_number_that_it_spells(tmp_path, one, zero, decimal):
    path = write(tmp_path / "a.csv", f"y;x\n{one};1\n{zero};2\n".encode())
    assert table(path, label="y", numeric="x", positive=[1], decimal=decimal)[0] == [1, 0]


def test_a_label_with_another_decimal_sign_is_not_taken_for_0(tmp_path):
    path = write(tmp_path / "a.csv", b"y;x\n1;1\n1,0;2\n0;3\n")
    assert table(path, label="y", numeric="x", positive=[1]) == ([1, 0], [[1], [3]])


@pytest.mark.parametrize(
    "data",
    [
        b"text\tscore\nfine day\t1\tweb\nwet day\t0\tweb\n",
        b'"text","score"\n"fine day",1,"web"\n"wet day",0,"web"\n',
        b"id\ttext\n1\tfine day\tweb\n2\twet day\tweb\n",
    ],
)
def test_a_column_with_no_name_may_be_the_last(tmp_path, data):
    path = write(tmp_path / "a.csv", data)
    with pytest.raises(InputError, match=r"one more field than its header.*`columns`"):
        read(path)
    columns = ["id", "text", "source"] if data.startswith(b"id") else ["text", "score", "source"]
    assert read(path, columns=columns, header=True) == ["fine day", "wet day"]


def test_an_object_that_is_a_record_and_holds_records_needs_a_decision(tmp_path):
    path = write(tmp_path / "a.json", b'{"text": "A set", "rows": [{"text": "a"}, {"text": "b"}]}')
    with pytest.raises(InputError, match="records_key"):
        read(path)
    assert (read(path, records_key="rows"), read(path, records_key="")) == (["a", "b"], ["A set"])


@pytest.mark.parametrize(
    ("name", "data", "keys"),
    [
        ("a.data", b"  1   0.5\n0  12.0 \n", {"delimiter": " ", "header": False, "label": 0, "numeric": [1]}),
        ("a.dat", b"1::0.5\n0::12\n", {"delimiter": "::", "header": False, "label": 0, "numeric": [1]}),
        ("a.txt", b"y\tx\n1\t0.5\n0\t12\n", {}),
        ("a.csv", b"y,x\n1,0.5\nY, X\n0,12\n", {}),
        ("a.csv", b"y,x\n1,0.5\n0,12\n", {"columns": ["y", "x"]}),
        ("a.csv", b'"y","x"\n"7",1,0.5\n"8",0,12\n', {}),
        ("a.csv", b"From the survey\n1,0.5\n0,12\n", {"header": False, "label": 0, "numeric": [1]}),
        ("a.jsonl", b'{"y": 1, "p": {"x": 0.5}}\n{"y": 0, "p": {"x": 12}}', {"numeric": "p.x"}),
        ("a.json", b'{"version": [1], "rows": [{"y": 1, "x": 0.5}, {"y": 0, "x": 12}]}', {}),
    ],
)
def test_no_column_shifts(tmp_path, name, data, keys):
    keys = {"label": "y", "numeric": "x", **keys}
    assert table(write(tmp_path / name, data), **keys) == ([1, 0], [[0.5], [12]])


def test_a_question_mark_is_a_missing_number(tmp_path):
    batch = Loader(write(tmp_path / "a.csv", b"y,x\n1,?\n0,2\n"), **TABLE, label="y", numeric="x").get_batch()
    assert batch["missing"].tolist() == [[1], [0]]


@pytest.mark.parametrize("keys", [{"text_column": "body"}, {"sheet": "One"}, {"records_key": "data"}])
def test_a_setting_that_would_have_no_effect_is_refused(tmp_path, keys):
    with pytest.raises(InputError, match=f"{next(iter(keys))} = .* would have no effect"):
        read(write(tmp_path / "a.txt", b"One paragraph.\n\nAnother.\n"), **keys)


def test_escaped_quotes_are_read_by_the_key_that_the_refusal_names(tmp_path):
    path = write(tmp_path / "a.csv", b'text\n"say \\"go\\", now"\nplain\n')
    with pytest.raises(InputError, match="set escape"):
        read(path)
    assert read(path, escape="\\") == ['say "go", now', "plain"]


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "été"), ("utf-16-be", "été"), ("utf-16-le", "ไทย")]
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, word):
    texts = [f"{word} {number}" if number % 10 == 0 else f"row {number}" for number in range(300)]
    path = write(tmp_path / "a.csv", as_csv(texts).decode().encode(encoding))
    with pytest.raises(InputError, match="encoding = "):
        read(path)
    assert read(path, encoding=encoding) == texts


def test_a_named_encoding_wins_over_what_looks_like_a_mark(tmp_path):
    assert read(write(tmp_path / "a.txt", codecs.BOM_UTF16_LE + b"ab"), encoding="cp1252") == ["ÿþab"]


def test_a_codec_that_is_not_for_text_is_no_encoding():
    with pytest.raises(InputError, match="'base64' is not an encoding"):
        read("a.txt", encoding="base64")


@pytest.mark.parametrize("make", [Loader, Dataset])
def test_another_encoding_is_refused_however_late_and_rare_its_accents_are(tmp_path, make):
    def skipped(rest, **keys):
        path = write(tmp_path / "a.txt", b"a line in plain ASCII\n" * 20_000 + rest)
        data = make(path, documents="line", max_length=32, **keys)
        for _ in data if make is Loader else ():
            pass
        return data.report()["skipped_records"]

    with pytest.raises(InputError, match='encoding = "cp1252"'):
        skipped(b"\xe9t\xe9\n" * 12)
    assert read(tmp_path / "a.txt", documents="line", encoding="cp1252")[-1] == "été"
    assert skipped(b"\xe9t\xe9\n") == 1
    assert skipped(("été\n".encode() + b"cut \xc3\n") * 12, shuffle=False) == 12


def test_many_records_that_are_bad_for_one_reason_stop_the_job(tmp_path):
    lines = [json.dumps({"text" if number % 8 else "body": "a"}) for number in range(1, 400)]
    path = write(tmp_path / "a.jsonl", "\n".join(lines).encode())
    with pytest.raises(InputError, match="bad for one reason"):
        list(Loader(path))
    assert len(texts_in(Loader(path, max_bad_share=0.2))) == 350


def test_end_of_text_markers_divide_documents(tmp_path):
    path = write(tmp_path / "a.txt", b"One.\r\n\r\nMore.\r\n<|endoftext|>\r\nTwo.\r\n<|endoftext|>\r\n")
    assert read(path) == ["One.\n\nMore.", "Two."]


def workbook(rows):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(out)
    return out.getvalue()


def test_containers_of_tables_give_the_records_of_the_plain_file(tmp_path):
    texts = documents(300)
    saved = datasets.Dataset.from_dict({"text": texts})
    datasets.DatasetDict(train=saved, test=saved.select([0])).save_to_disk(tmp_path / "saved")
    pyarrow.feather.write_feather(pyarrow.table({"text": texts}), tmp_path / "a.feather", chunksize=20)
    write(tmp_path / "a.xlsx", workbook([["A title"], ["id", "text"], *enumerate(texts)]))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/a.csv", as_csv(texts))
        archive.writestr("__MACOSX/in/._a.csv", b"\0\5")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(write(tmp_path / "b.jsonl", as_jsonl(texts)), "b.jsonl")
    for name in ("saved", "a.feather", "a.xlsx", "a.zip", "a.zip::/in/*.csv"):
        assert read(f"{tmp_path}/{name}") == texts, name
    assert read(f"zip://in/a.csv::{tmp_path}/a.zip") == read(f"tar://b.jsonl::{tmp_path}/a.tar") == texts


def test_a_formula_gives_its_saved_value_or_a_bad_record(tmp_path):
    path = write(tmp_path / "a.xlsx", workbook([["text", "x"], ["=1+1", 1], ["plain", "=B2"]]))
    fault, text = read(path)
    assert ("no saved value" in fault["reason"], text) == (True, "plain")
    with zipfile.ZipFile(path) as unsaved, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as saved:
        for name in unsaved.namelist():
            saved.writestr(name, re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>2</v>", unsaved.read(name)))
    assert read(tmp_path / "b.xlsx") == ["2", "plain"]


def test_zip_files_in_a_folder_are_read_unless_they_were_unpacked_there(tmp_path):
    for name in ("a", "b", "test"):
        with zipfile.ZipFile(tmp_path / f"{name}.csv.zip", "w") as archive:
            archive.writestr("part.csv", as_csv([name]))
    assert read(tmp_path) == ["a", "b"]
    write(tmp_path / "a.csv", as_csv(["a"]))
    assert read(tmp_path) == ["a", "b"]


def test_partition_columns_come_from_the_folders(tmp_path):
    rows = pyarrow.table({"y": [1, 0], "x": [3, 20]})
    pyarrow.parquet.write_to_dataset(rows, tmp_path / "d", partition_cols=["x"])
    assert table(tmp_path / "d", label="y", numeric="x") == ([1, 0], [[3], [20]])


IDS = [*b"one", 256, *b"two and more", 256]


def ids_in(loader):
    return [id_ for batch in loader for id_ in batch["input_ids"][batch["attention_mask"] == 1].tolist()]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize("name", ["a.bin", "a.npy"])
def test_files_of_token_ids(tmp_path, name, dtype):
    ids = np.array(IDS * 900, dtype)
    ids.tofile(tmp_path / name) if name == "a.bin" else np.save(tmp_path / name, ids)
    load_vocabulary("bytes").save(tmp_path / "tokenizer")
    keys = {"tokenizer": tmp_path / "tokenizer", "max_length": 16}
    assert ids_in(Loader(tmp_path / name, shuffle=False, packing="concat", **keys)) == ids.tolist()
    assert sorted(texts_in(Loader(tmp_path / name, **keys))) == ["one"] * 900 + ["two and more"] * 900


def test_a_file_that_holds_fewer_ids_than_its_header_says_is_refused(tmp_path):
    data = np.array([20240520, 1, 1000, *[0] * 253], "<i4").tobytes() + np.ones(400, "<u2").tobytes()
    with pytest.raises(InputError, match="cut short"):
        read(write(tmp_path / "a.bin", data))


def test_the_end_token_may_be_named_only_in_the_map_of_special_tokens(tmp_path):
    (tokenizer := Tokenizer.from_str(load_vocabulary("bytes").tokenizer.to_str())).add_special_tokens(
        ["<stop>"]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path / "tokenizer_config.json", b'{"model_max_length": 512}')
    write(tmp_path / "special_tokens_map.json", b'{"eos_token": "<stop>"}')
    assert load_vocabulary(str(tmp_path)).eos_id == tokenizer.token_to_id("<stop>")


def test_a_column_of_ids_keeps_its_mask_and_labels(tmp_path):
    row = {"input_ids": [5, 70000, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, -100, 7, -100]}
    path = write(tmp_path / "a.jsonl", json.dumps(row).encode())
    batch = Loader(path, max_length=4, packing="pad").get_batch()
    assert ids_in([batch]) == [5, 70000, 7]
    assert batch["labels"].tolist() == [row["labels"]]
    with pytest.raises(InputError, match="holds the id 70,000"):
        Loader(path, tokenizer="bytes").get_batch()


def test_notes_beside_files_of_ids_are_no_data(tmp_path):
    np.array(IDS, np.uint16).tofile(tmp_path / "part0.bin")
    write(tmp_path / "log.txt", b"finished")
    write(tmp_path / "meta.json", b'{"count": 17}')
    assert ids_in(Loader(tmp_path, token_dtype="uint16", shuffle=False)) == IDS
    write(tmp_path / "stories.txt", b"Once")
    with pytest.raises(InputError, match=r"several types.*`file_type`"):
        Loader(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "keys"),
    [
        *(
            ("a.jsonl", json.dumps({"input_ids": [5, 6, 7], mask: [0, 1, 1]}), {})
            for mask in ("completion_mask", "assistant_masks", "loss_mask")
        ),
        ("a.jsonl", '{"input_ids": [5, 6, 7], "labels": [null, 6, 7]}', {}),
        ("a.jsonl", '{"input_ids": [5, 6, 7], "labels": [5, 6, 7], "loss_mask": [false, true, true]}', {}),
        (
            "a.jsonl",
            '{"t": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, 6, 7, 0]}',
            {"text_column": "t"},
        ),
        ("a.csv", "input_ids,labels\n[5 6 7],[-100    6    7]", {}),
        ("a.csv", 'tokens,labels\n"[5, 6, 7]",[nan 6. 7.]', {"text_column": "tokens"}),
    ],
)
def test_only_the_ids_that_a_mask_chooses_get_labels(tmp_path, name, data, keys):
    batch = Loader(write(tmp_path / name, data.encode()), max_length=4, packing="pad", **keys).get_batch()
    assert (ids_in([batch]), batch["labels"].tolist()) == ([5, 6, 7], [[-100, 6, 7, -100]])


@pytest.mark.parametrize("row", ["[5 6 ... 8 9],", "[5 6],[1]", "[5 6],[0.5 1]", "[5 6],[a b]"])
def test_ids_or_a_mask_that_cannot_be_read_make_a_bad_record(tmp_path, row):
    (fault,) = read(write(tmp_path / "a.csv", f"input_ids,loss_mask\n{row}".encode()))
    assert fault["line"] == 2


def test_text_beside_ids_with_labels_needs_a_decision(tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"text": "ab", "input_ids": [97, 98], "labels": [-100, 98]}')
    with pytest.raises(InputError, match='text_column = "input_ids"'):
        read(path)
    assert read(path, text_column="text") == ["ab"]
