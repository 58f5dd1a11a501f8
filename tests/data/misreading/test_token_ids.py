"""Token ids keep their masks and labels, or are refused."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from paceline import Loader
from paceline.base.errors import InputError
from paceline.data.text.vocabulary import load_vocabulary
from tests.data.samples import read, texts_in, write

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
