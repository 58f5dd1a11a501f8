"""A file as people really save it gives the records of a clean one, or a message that names the cause."""

import bz2
import codecs
import gzip
import json
import lzma
import struct
import tracemalloc
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from paceline.base.errors import InputError
from paceline.data.listing.list_files import list_files
from tests.data.samples import (
    as_csv,
    as_json,
    as_jsonl,
    as_parquet,
    as_text,
    documents,
    read,
    settings,
    write,
)

TEXTS = documents(600)
CLEAN = {
    "a.txt": as_text(TEXTS),
    "a.jsonl": as_jsonl(TEXTS),
    "a.json": as_json(TEXTS),
    "a.csv": as_csv(TEXTS),
    "a.tsv": as_csv(TEXTS, "\t"),
}
COMPRESS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}
SAVED = {
    "clean": lambda data: data,
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "utf-16": lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-32": lambda data: data.decode().encode("utf-32"),
    "no-last-newline": lambda data: data.rstrip(b"\n"),
    "blank-lines-around": lambda data: b"\n \n" + data + b"\n\n",
    "gzip-under-a-plain-name": lambda data: gzip.compress(codecs.BOM_UTF8 + data),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_however_a_file_was_saved_its_records_are_the_same(tmp_path, name, saved):
    assert read(write(tmp_path / name, SAVED[saved](CLEAN[name]))) == TEXTS


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.tsv"])
def test_a_plain_file_is_cut_into_many_units(tmp_path, name):
    listing = list_files(settings(path=write(tmp_path / name, CLEAN[name])), "train")
    assert listing["sources"][0]["files"][0]["units"] >= 5


@pytest.mark.parametrize(
    ("name", "data", "keys"),
    [
        ("array.jsonl", as_json(TEXTS), {}),
        ("one-line.json", json.dumps([{"text": text} for text in TEXTS]).encode(), {}),
        ("strings.json", json.dumps(TEXTS).encode(), {}),
        ("pretty.json", "".join(json.dumps({"text": text}, indent=2) for text in TEXTS).encode(), {}),
        ("lines.json.gz", gzip.compress(as_jsonl(TEXTS)), {}),
        ("no-suffix", as_jsonl(TEXTS), {}),
        ("part-0", as_parquet(TEXTS), {}),
        ("a.parquet.gz", gzip.compress(as_parquet(TEXTS)), {}),
        ("lines.txt", as_jsonl(TEXTS), {"file_type": "jsonl"}),
        ("semicolons.csv", as_csv(TEXTS, ";"), {}),
        ("mac.csv", b"id,text\r" + b"".join(as_csv([t], header=False)[:-1] + b"\r" for t in TEXTS), {}),
        ("tabs.csv", as_csv(TEXTS, "\t"), {}),
        ("titled.csv", b"sep=,\nExport of 2 May\n,\n" + as_csv(TEXTS).replace(b"text", b" Text ", 1), {}),
        ("joined.csv", as_csv(TEXTS[:9]) + as_csv(TEXTS[9:]), {}),
        ("headerless.csv", as_csv(TEXTS, header=False), {"text_column": 1}),
        ("named.tsv", as_csv(TEXTS, "\t", header=False), {"columns": ["id", "text"]}),
        ("a.csv", as_csv(TEXTS).decode().encode("gb18030"), {"encoding": "gb18030"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_content_decides_the_form(tmp_path, name, data, keys):
    assert read(write(tmp_path / name, data), **keys) == TEXTS


def test_an_array_may_hold_what_python_writes_and_strict_json_forbids(tmp_path):
    data = b'[{"text": "a\tb", "x": NaN}, {"text": "\\udc00c", "x": 123456789012345678901234567890}]'
    assert read(write(tmp_path / "a.json", data)) == ["a\tb", "\ufffdc"]


def test_plain_text_by_paragraph_line_or_file(tmp_path):
    path = write(tmp_path / "a.txt", b" one\ntwo \n \t\n\nthree\n")
    assert read(path) == [" one\ntwo ", "three"]
    assert read(path, documents="line") == [" one", "two ", "three"]
    assert read(path, documents="file") == [" one\ntwo \n \t\n\nthree\n"]


@pytest.mark.parametrize("writer", [as_text, as_jsonl, as_json, as_csv, as_parquet])
def test_records_that_span_many_blocks_and_units_stay_whole(tmp_path, writer):
    texts = [*TEXTS[:50], 'a "line",\n' * 20_000 + "end", *TEXTS[50:99], "x" * 300_000, "last"]
    assert read(write(tmp_path / "a", writer(texts)), file_type=writer.__name__[3:]) == texts


def test_text_stays_text_and_other_columns_are_not_read(tmp_path):
    assert read(write(tmp_path / "a.csv", b"n,text\n1,NA\n,null\nx,007\n")) == ["NA", "null", "007"]
    for name, other in [("1", pyarrow.nulls(1)), ("2", ["a string"])]:
        pyarrow.parquet.write_table(
            pyarrow.table({"other": other, "text": [name]}), tmp_path / f"{name}.parquet"
        )
    assert read(f"{tmp_path}/*.parquet") == ["1", "2"]


def test_quotes_in_a_raw_tsv_are_characters(tmp_path):
    texts = ['"Go," she said', 'a 5" nail', '"open', "plain"]
    path = write(tmp_path / "a.tsv", "".join(f"{text}\t1\n" for text in ["text", *texts]).encode())
    assert read(path) == texts


@pytest.mark.parametrize("junk", [b"[INFO] exporting", b"[1]", b'{"text": "cut', b"id,text"])
def test_a_bad_first_line_does_not_hide_json_lines(tmp_path, junk):
    fault, *records = read(write(tmp_path / "a.jsonl", junk + b"\n" + as_jsonl(TEXTS)))
    assert (fault["line"], records) == (1, TEXTS)


def test_odd_json_is_read(tmp_path):
    lines = [rb'{"text": "a\ud83d b"}', b'{"text": "tab\there", "score": NaN}', b'\xef\xbb\xbf{"text": "c"}']
    assert read(write(tmp_path / "a.jsonl", b"\n".join(lines))) == ["a\ufffd b", "tab\there", "c"]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_every_member_of_a_compressed_file_is_read(tmp_path, suffix):
    data, compress = as_jsonl(TEXTS), COMPRESS[suffix]
    members = compress(data[:1001]) + compress(b"") + bytes(8) + compress(data[1001:]) + bytes(4)
    assert read(write(tmp_path / f"a.jsonl.{suffix}", members)) == TEXTS


def test_zstd_with_a_skippable_frame_and_a_long_window(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    data = struct.pack("<III", 0x184D2A50, 4, 0) + compressor.compress(as_jsonl(TEXTS)) + compressor.flush()
    assert read(write(tmp_path / "a.jsonl.zst", data)) == TEXTS


def _flipped(data, at):
    return data[:at] + bytes(byte ^ 0xFF for byte in data[at : at + 8]) + data[at + 8 :]


@pytest.mark.parametrize("harm", ["cut", "cut-at-the-end", "second-member", "empty"])
@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_damaged_compressed_file_is_an_error_that_names_it(tmp_path, suffix, harm):
    data = COMPRESS[suffix](as_jsonl(TEXTS))
    harmed = {
        "cut": data[: len(data) // 2],
        "cut-at-the-end": data[:-2],
        "second-member": data + _flipped(data, 0),
    }
    with pytest.raises(InputError, match=rf"hurt\.jsonl\.{suffix} is (cut short|damaged|empty)"):
        read(write(tmp_path / f"hurt.jsonl.{suffix}", harmed.get(harm, b"")))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("hurt.parquet", as_parquet(TEXTS)[:-100]),
        ("hurt.parquet", _flipped(as_parquet(TEXTS), 600)),
        ("hurt.json", as_json(TEXTS)[:-1]),
        ("hurt.json", as_json(TEXTS)[:5000]),
        ("hurt.csv", b'id,text\n1,fine\n2,"never\ncloses'),
        ("hurt.txt", "text".encode("utf-16")[:-1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_cut_or_damaged_files_are_errors_too(tmp_path, name, data):
    with pytest.raises(InputError, match=rf"{name} is cut short"):
        read(write(tmp_path / name, data))


@pytest.mark.parametrize("writer", [as_jsonl, as_json, as_csv, as_parquet])
def test_a_wrong_column_lists_the_columns_there_are(tmp_path, writer):
    path = write(tmp_path / f"a.{writer.__name__[3:]}", writer(TEXTS))
    with pytest.raises(InputError, match=r"no column 'body'\. Its columns are: 'id', 'text'"):
        list_files(settings(path=path, text_column="body"), "train")


def test_files_that_hold_no_text_say_what_they_are(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.csv", "w") as archive:
        archive.writestr("a.csv", as_csv(TEXTS))
    with pytest.raises(InputError, match="is a zip archive"):
        read(tmp_path / "a.csv")
    with pytest.raises(InputError, match="is binary"):
        read(write(tmp_path / "a.dat", bytes(range(256)) * 20))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "bad", "reason"),
    [
        ("a.jsonl", b'{"text": "cut', "not valid JSON"),
        ("a.jsonl", b"[1]", "not a JSON object"),
        ("a.jsonl", b'{"text": null}', "missing or null"),
        ("a.jsonl", b'{"text": 7}', "holds int"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "not UTF-8"),
        ("a.txt", b"\ncaf\xe9", "not UTF-8"),
        ("a.csv", b"1,a comma, unquoted", "3 fields, not 2"),
        ("a.csv", b'1,"a stray quote', "malformed"),
    ],
)
def test_a_bad_record_has_its_file_and_line_and_spares_the_rest(tmp_path, compress, name, bad, reason):
    before = CLEAN[name] + bad
    after = {
        "a.jsonl": as_jsonl(TEXTS),
        "a.txt": b"\n" + as_text(TEXTS),
        "a.csv": as_csv(TEXTS, header=False),
    }
    path = write(tmp_path / name, compress(before + b"\n" + after[name]))
    records = read(path)
    fault = records.pop(len(TEXTS))
    assert records == TEXTS * 2
    assert (fault["file"], fault["line"]) == (path, before.count(b"\n") + 1)
    assert reason in fault["reason"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("writer", [as_text, as_jsonl, as_csv])
def test_an_oversized_record_is_refused_without_being_held(tmp_path, writer, compress):
    path = write(tmp_path / "a", compress(writer(["before", "x" * 12_000_000, "after"])))
    read(
        write(tmp_path / "b", compress(writer(TEXTS))), file_type=writer.__name__[3:]
    )  # Imports take memory.
    tracemalloc.start()
    before, fault, after = read(path, file_type=writer.__name__[3:], max_record_bytes=100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (before, after) == ("before", "after")
    assert "over 100,000 bytes" in fault["reason"]
    assert peak < 4_000_000
