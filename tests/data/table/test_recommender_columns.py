"""Shared keys, sequences, several labels, weights, splits by value, and fields."""

import datetime

import pytest

from paceline import InputError, Loader, key


@pytest.fixture
def read(tmp_path):
    def first_batch(text, name="a.csv", **settings):
        (tmp_path / name).write_text(text)
        loader = Loader(
            kind="table", path=str(tmp_path / name), shuffle=False, on_bad_record="stop", **settings
        )
        return {name: each.tolist() for name, each in loader.get_batch().items()}

    return first_batch


def test_a_history_shares_the_items_keys_and_keeps_its_order(read):
    columns = {"categorical": ["movie"], "multi_valued": ["tags", "seen"]}
    batch = read(
        "movie,tags,seen\n7,a,9|8|7\n8,,\n9,a|b,7\n",
        **columns,
        shared_keys={"seen": "movie"},
        sequences={"seen": 2},
    )
    seven, eight = key("movie", 7), key("movie", 8)
    assert batch["keys"][0] == [seven]
    assert (batch["seen"], batch["seen_mask"]) == (
        [[eight, seven], [0, 0], [seven, 0]],
        [[1, 1], [0, 0], [1, 0]],
    )


def test_several_labels_and_a_weight(read):
    settings = {"label": ["a", "b"], "weight_column": "w", "numeric": ["x"]}
    batch = read("a,b,w,x\n1,0,2.5,0\n0,1,0,0\n", **settings)
    assert (batch["labels"], batch["weights"]) == ([[1, 0], [0, 1]], [2.5, 0])
    with pytest.raises(InputError, match="a weight is a number from 0 up"):
        read("a,b,w,x\n1,0,,0\n", **settings)


@pytest.mark.parametrize(
    ("times", "bounds"),
    [
        (["9", "10", "1e2"], (10, 100)),
        (
            ["2024-03-01T01:00+02:00", "2024-03-01", "2024-04-01 12:00"],
            (datetime.date(2024, 3, 1), "2024-04-01"),
        ),
    ],
)
def test_a_split_by_a_number_or_a_time(read, times, bounds):
    text = "t,y,x\n" + "".join(f"{time},{number},0\n" for number, time in enumerate(times))
    settings = {
        "label": "y",
        "numeric": ["x"],
        "split_column": "t",
        "validation_from": bounds[0],
        "test_from": bounds[1],
    }
    assert [read(text, **settings, split=each)["labels"] for each in ("train", "validation", "test")] == [
        [0],
        [1],
        [2],
    ]
    with pytest.raises(InputError, match="column 't' holds 'soon'"):
        read(text + "soon,0,0\n", **settings)


def test_fields(read):
    batch = read("1 1:7:0.5 0:3:1 1:8:1\n", "a.ffm", fields=2)
    assert batch["bag_keys"] == [key("field0", 3), key("field1", 7), key("field1", 8)]
    assert (batch["bag_offsets"], batch["bag_weights"]) == ([[0, 1]], [1, 0.5, 1])
    assert read("1 3:1 9:1\n", "a.libsvm", fields=2)["bag_keys"] == [key("field0", 3), key("field1", 9)]
    with pytest.raises(InputError, match=r"does not have data\.fields = 2"):
        read("1 3:1 9:1\n0 3:1\n", "a.libsvm", fields=2)
