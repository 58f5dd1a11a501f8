"""From a table's files to its batches."""

import gzip
import json
import math

import numpy as np
import pytest

from paceline import key
from paceline.base.errors import InputError
from paceline.data.order.cursor import counts_at
from tests.data.samples import plain, run, settings, write
from tests.data.table.samples import KEYS, as_csv, as_jsonl, as_parquet, bags_in, table

ROWS = table(60)
CSV = as_csv(ROWS)


@pytest.fixture
def load(tmp_path):
    """The one batch of a file, in file order, and its counts."""

    def load(data, name="a.csv", **keys):
        path = write(tmp_path / name, data.encode() if isinstance(data, str) else data)
        ((cursor, batch),) = run(
            settings(**{"kind": "table", "shuffle": False, **keys}, path=path, batch_size=999)
        )
        return batch, counts_at(cursor)

    return load


def test_a_batch_holds_labels_numbers_keys_and_bags(load):
    batch, counts = load(CSV, **KEYS)
    assert {name: (array.dtype.name, array.ndim) for name, array in batch.items()} == {
        "labels": ("float32", 1),
        "numeric": ("float32", 2),
        "missing": ("float32", 2),
        "keys": ("int64", 2),
        "bag_offsets": ("int64", 2),
        "bag_keys": ("int64", 1),
        "bag_weights": ("float32", 1),
    }
    numbers = [[row[name] for name in KEYS["numeric"]] for row in ROWS]
    assert (batch["labels"].tolist(), counts.skipped) == ([row["clicked"] for row in ROWS], 0)
    assert batch["missing"].tolist() == [[number is None for number in row] for row in numbers]
    logs = [[math.copysign(math.log1p(abs(n or 0)), n or 0) for n in row] for row in numbers]
    np.testing.assert_allclose(batch["numeric"], logs, rtol=1e-6)
    assert batch["keys"].tolist() == [[key(name, row[name]) for name in KEYS["categorical"]] for row in ROWS]
    assert bags_in(batch) == [
        [[key(name, value) for value in row[name]] for name in KEYS["multi_valued"]] for row in ROWS
    ]
    assert set(batch["bag_weights"]) == {1}


FORMS = {
    "a.tsv": as_csv(ROWS, "\t"),
    "a.jsonl": as_jsonl(ROWS),
    "a.json": json.dumps(ROWS, indent=1).encode(),
    "a.parquet": as_parquet(ROWS),
    "floats.parquet": as_parquet(
        [{**row, "user": float(row["user"]), "clicked": row["clicked"] == 1} for row in ROWS]
    ),
    "floats.csv": as_csv(
        [{**row, "user": float(row["user"]), "clicked": row["clicked"] == 1} for row in ROWS]
    ),
    "a.csv.gz": gzip.compress(CSV),
    "semicolons.csv": b"\xef\xbb\xbfExported today\n\n" + as_csv(ROWS, ";"),
    "utf16.csv": CSV.decode().encode("utf-16"),
    "json lists.csv": as_csv(ROWS, bag=json.dumps),
    "python lists.csv": as_csv(ROWS, bag=repr),
    "numpy lists.csv": as_csv(ROWS, bag=lambda values: str(np.array(values))),
    "spaced.csv": as_csv(ROWS, bag=lambda values: " | ".join(map(str, values))),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_shuffled_batch(load, name):
    assert plain(load(FORMS[name], name, shuffle=True, **KEYS)[0]) == plain(
        load(CSV, shuffle=True, **KEYS)[0]
    )


def test_a_file_without_a_header_takes_names_or_numbers(load):
    data = as_csv(ROWS, header=False)
    assert plain(load(data, columns=list(ROWS[0]), **KEYS)[0]) == plain(load(CSV, **KEYS)[0])
    batch, _ = load(data, header=False, label=0, categorical=[3])
    assert batch["keys"].tolist() == [[key(3, row["user"])] for row in ROWS]


def test_criteo_needs_no_column_names(load):
    line = "\t".join(["1", "-1", *[""] * 11, "5", "68fd1e64", *[""] * 24, "00e12345"])
    batch, _ = load(f"{line}\n{line}\r\n", "day_0", file_type="criteo", numeric_transform="none")
    assert batch["numeric"].tolist() == [[-1, *[0] * 11, 5]] * 2
    assert batch["missing"].sum(axis=1).tolist() == [11, 11]
    assert batch["keys"][1, [0, 1, 25]].tolist() == [
        key("C1", "68fd1e64"),
        key("C2", None),
        key("C26", "00e12345"),
    ]


def test_libsvm_gives_a_weighted_bag(load):
    data = "# made today\n+1 qid:4 3:1 11:0.5 # first\r\n\n-1\t3:2\n1 3:1 3:1\n-1\n1 3=1\n"
    batch, counts = load(data, "a9a")
    assert batch["labels"].tolist() == [1, -1, -1]
    assert bags_in(batch) == [[[key("features", 3), key("features", 11)]], [[key("features", 3)]], [[]]]
    assert bags_in(batch, "bag_weights") == [[[1, 0.5]], [[2]], [[]]]
    assert [fault["line"] for fault in counts.faults] == [5, 7]
    keys = {"label": "label", "positive": 1, "numeric": [3, 11], "categorical": "qid"}
    batch, _ = load(data, "a.svm", numeric_transform="none", **keys)
    assert (batch["labels"].tolist(), batch["numeric"].tolist()) == ([1, 0, 0], [[1, 0.5], [2, 0], [0, 0]])
    assert batch["keys"][0].tolist() == [key("qid", 4)]


def test_an_object_is_a_weighted_bag_and_a_label_is_optional(load):
    batch, _ = load(
        '{"t": {"a": 2, "b": null}}\n{"t": ["c", null, ""]}\n{"t": 5}\n', "a.jsonl", multi_valued="t"
    )
    assert "labels" not in batch
    assert bags_in(batch) == [[[key("t", value)]] for value in ("a", "c", 5)]
    assert batch["bag_weights"].tolist() == [2, 1, 1]


def test_separators_decimals_and_labels_can_be_chosen(load):
    keys = {"label": "y", "positive": [">50K"], "numeric": "x", "multi_valued": "t", "categorical": "t"}
    data = "y;x;t\n >50K;1,5;a,b\n<=50K;NA;\n<=50K;1.234;\n"
    batch, counts = load(data, decimal=",", separator=",", numeric_transform="none", **keys)
    assert (batch["labels"].tolist(), batch["numeric"].tolist()) == ([1, 0], [[1.5], [0]])
    assert (batch["keys"].shape, bags_in(batch)) == ((2, 0), [[[key("t", "a"), key("t", "b")]], [[]]])
    assert "'1.234'" in counts.faults[0]["reason"]


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"clicked": None}, "'clicked' is empty"),
        ({"clicked": "spam"}, "list those that mean 1 in `positive`"),
        ({"price": "1,5"}, 'set decimal = ","'),
        ({"price": "1_000"}, "not a number"),
        ({"price": "-inf"}, "beyond the range"),
        ({"price": 10**400}, "beyond the range"),
        ({"price": [1]}, "holds list, not a number"),
        ({"city": ["a", "b"]}, "list it in multi_valued"),
        ({"tags": [["a"]]}, "not a single value"),
        ({"tags": {"a": "heavy"}}, "not a number"),
    ],
)
def test_a_bad_row_is_counted_with_its_line(load, cells, reason):
    rows = [*ROWS[:30], {**ROWS[0], **cells}, *ROWS[30:]]
    batch, counts = load(as_jsonl(rows), "a.jsonl", **KEYS)
    assert plain(batch) == plain(load(CSV, **KEYS)[0])
    ((line, found),) = [(fault["line"], fault["reason"]) for fault in counts.faults]
    assert line == 31 and reason in found
    with pytest.raises(InputError, match=r"bad record in .*a\.jsonl, line 31"):
        load(as_jsonl(rows), "a.jsonl", on_bad_record="stop", **KEYS)


@pytest.mark.parametrize(
    "cells", [{"city": "x" * 200_000}, {"tags": ["x" * 200_000]}, {"seen": [1] * 20_000}]
)
@pytest.mark.parametrize(
    ("name", "spell"), [("a.jsonl", as_jsonl), ("a.parquet", as_parquet), ("a.csv", as_csv)]
)
def test_a_long_field_is_whole_up_to_the_limit(load, cells, name, spell):
    data = spell([{**ROWS[0], **cells}, *ROWS])
    assert len(load(data, name, **KEYS)[0]["labels"]) == 61
    assert "over 30,000 bytes" in load(data, name, max_record_bytes=30_000, **KEYS)[1].faults[0]["reason"]


def test_a_column_may_change_type_between_files(tmp_path):
    write(tmp_path / "0.parquet", as_parquet([{"id": None, "x": None, "unused": None}]))
    write(tmp_path / "1.parquet", as_parquet([{"unused": "text", "x": "2", "id": 7}]))
    write(tmp_path / "2.csv", b"x,id\n")
    write(tmp_path / "3.csv", b"x,id\n2,7\n")
    ((_, batch),) = run(settings(path=tmp_path, kind="table", numeric="x", categorical="id", shuffle=False))
    assert batch["keys"].tolist() == [[key("id", None)], [key("id", 7)], [key("id", 7)]]
    assert batch["missing"].tolist() == [[1], [0], [0]]


@pytest.mark.parametrize(
    ("name", "data", "keys", "message"),
    [
        ("a.csv", CSV, {**KEYS, "label": "click"}, "no column 'click'. Its columns are: 'clicked', 'price'"),
        ("a.csv", CSV, {**KEYS, "numeric": ["tags"]}, "most of the train records are bad"),
        ("a.csv", CSV, {"label": "clicked"}, "name its columns .* It starts with: clicked,price"),
        ("a.csv", CSV, {"file_type": "csv"}, "a table needs columns"),
        ("a.csv", CSV, {**KEYS, "numeric": ["clicked"]}, "is the label"),
        ("a.csv", CSV, {**KEYS, "numeric": ["age", "age"]}, "lists 'age' twice"),
        ("a.csv", CSV, {**KEYS, "kind": "text"}, 'goes with kind = "table"'),
        ("a.txt", b"Some prose.\n", KEYS, "no column 'clicked'"),
        ("a.svm", b"1 3:1\n", {"numeric": "age"}, "Its columns are: 'label', 'qid', 'features'"),
        ("a.csv.gz", FORMS["a.csv.gz"][:-40], KEYS, r"a\.csv\.gz is cut short"),
        ("a.parquet", FORMS["a.parquet"][:-40], KEYS, r"a\.parquet is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_cause(load, name, data, keys, message):
    with pytest.raises(InputError, match=message):
        load(data, name, **keys)
