"""Labels and columns are read rightly, or refused with the key that decides."""

import pytest

from paceline import Loader
from paceline.base.errors import InputError
from tests.data.misreading.tables import TABLE, table
from tests.data.samples import read, write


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
