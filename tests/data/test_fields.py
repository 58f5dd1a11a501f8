"""Labelled text, preferences, further columns, and a transform of the user's."""

import json

import pytest
import torch
import transformers

from paceline import InputError, Loader
from tests.recipes.samples import write_encoder, write_pictures, write_pretrained

SIDES = {"chosen_column": "chosen", "rejected_column": "rejected"}


@pytest.fixture
def read(tmp_path):
    def first_batch(records, **settings):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return Loader(
            path=str(tmp_path / "a.jsonl"), shuffle=False, on_bad_record="stop", **settings
        ).get_batch()

    return first_batch


def test_a_pair_is_framed_and_cut_as_transformers_does_it(read, tmp_path):
    folder, texts = (
        write_encoder(tmp_path / "bert"),
        [("the fox", "a dog"), ("the quick brown fox jumps", "vex " * 9)],
    )
    records = [{"a": a, "b": b, "y": y} for (a, b), y in zip(texts, (10, 9), strict=True)]
    batch = read(records, text_column="a", second_text_column="b", label="y", tokenizer=folder, max_length=12)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer(*map(list, zip(*texts, strict=True)), truncation=True, max_length=12, padding=True)
    assert {name: each.tolist() for name, each in batch.items()} == {**expected, "labels": [1, 0]}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["yes", "Yes"], "spelt both"),
        (["good", "good."], "spelt both"),
        (["caf\xe9", "cafe\u0301"], "spelt both"),
        ([0.5, 1], "no classes"),
        (["a", None], "no label"),
        ([0, -1], "no label"),
    ],
)
def test_doubtful_labels_are_refused(read, labels, message):
    with pytest.raises(InputError, match=message):
        read([{"text": "a", "label": each} for each in labels], label="label")


def test_every_form_of_a_preference_gives_the_templates_ids(read, tmp_path):
    folder = write_pretrained(tmp_path / "model")
    ask, good, bad = (
        [{"role": role, "content": text}]
        for role, text in (("user", "a dog"), ("assistant", "the fox"), ("assistant", "vex"))
    )
    forms = [
        {"prompt": "a dog", "chosen": "the fox", "rejected": "vex"},
        {"prompt": ask, "chosen": good, "rejected": bad},
        {"chosen": ask + good, "rejected": ask + bad},
        {"prompt": "a dog", "chosen": ask + good, "rejected": ask + bad},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for form in forms:
        batch = {name: each[0] for name, each in read([form], tokenizer=folder, **SIDES).items()}
        for at, answer in enumerate((good, bad)):
            ids, labels = batch["input_ids"][at, batch["attention_mask"][at] == 1], batch["labels"][at]
            assert ids.tolist() == tokenizer.apply_chat_template(ask + answer)["input_ids"]
            assert tokenizer.decode(labels[labels >= 0]) == f"{answer[0]['content']}<|end|>"


def test_texts_share_their_prompt_up_to_the_word_at_which_they_part(read):
    labels = read([{"chosen": "The sky is blue", "rejected": "The sky is black"}], **SIDES)["labels"][0]
    assert [bytes(row[(row >= 0) & (row < 256)].tolist()) for row in labels] == [b" blue", b" black"]
    with pytest.raises(InputError, match="no common prompt"):
        read([{"chosen": "yes", "rejected": "no"}], **SIDES)
    with pytest.raises(InputError, match="'question' may be its prompt"):
        read([{"question": "2+2?", "chosen": "It is 4", "rejected": "It is 5"}], **SIDES)


@pytest.mark.parametrize("kind", [{}, {"kind": "table", "numeric": ["x"]}], ids=["text", "table"])
def test_further_columns(read, kind):
    settings = kind | {"extra_columns": {"title": "text", "score": "float", "time": "int"}}
    records = [
        {"text": "a", "x": 1, "title": "h" * size, "score": "0.5", "time": 2**60 + size} for size in (1, 3)
    ]
    batch = read(records, **settings)
    assert (batch["score"].tolist(), batch["time"].tolist()) == ([0.5, 0.5], [2**60 + 1, 2**60 + 3])
    assert ((batch["title"] == ord("h")) & (batch["title_mask"] == 1)).sum(1).tolist() == [1, 3]
    with pytest.raises(InputError, match=r"'time' holds 1\.5, not a whole number"):
        read([records[0] | {"time": 1.5}], **settings)


def test_a_transform_is_seeded_by_record_and_epoch(tmp_path):
    write_pictures(tmp_path / "pictures", 12)
    views = (
        "[torch.tensor([random.random(), np.random.rand(), torch.rand(1).item(), training]) for _ in 'ab']"
    )
    code = f"import random, torch, numpy as np\ndef views(picture, training):\n    return {views}\n"
    (tmp_path / "own.py").write_text(code)
    settings = {"kind": "image", "path": str(tmp_path / "pictures"), "transform": f"{tmp_path}/own.py:views"}
    loader, state = Loader(**settings, batch_size=6), torch.get_rng_state()
    draws = torch.cat([loader.get_batch()["images"] for _ in range(4)])
    assert torch.get_rng_state().equal(state)
    assert (draws.shape, len(draws[..., :3].unique()), draws[..., 3].min()) == ((24, 2, 4), 24 * 2 * 3, 1)
    with Loader(**settings, batch_size=6, workers=2) as parallel:
        assert parallel.get_batch()["images"].equal(draws[:6])
    assert (
        Loader(**settings, batch_size=6, shard_rank=1, num_shards=2).get_batch()["images"].equal(draws[6:12])
    )
