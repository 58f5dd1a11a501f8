"""Encodings and containers give the records of a clean file, or are refused."""

import codecs
import io
import json
import re
import tarfile
import zipfile

import datasets
import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from paceline import Dataset, Loader
from paceline.base.errors import InputError
from tests.data.misreading.tables import table
from tests.data.samples import as_csv, as_jsonl, documents, read, texts_in, write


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
