"""Conversations and pairs: only responses get labels, and none is ever split."""

import json

import pytest

from paceline.data.order.cursor import counts_at
from paceline.data.text.vocabulary import load_vocabulary
from tests.data.samples import run, settings, write

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}{{ eos_token }}{% endfor %}"
PROMPTING = TURNS + "{% if add_generation_prompt %}[assistant]{% endif %}"
END = "<|endoftext|>"


def talk(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)
    ]


def first_batch(tmp_path, records, template=PROMPTING, **keys):
    load_vocabulary("bytes").save(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/chat_template.jinja").write_text(template)
    path = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)).encode())
    config = settings(**{"path": path, "tokenizer": tmp_path / "tokenizer", "shuffle": False, **keys})
    cursor, batch = run(config)[0]
    return batch, counts_at(cursor)


def decoded(batch, name="bytes"):
    """All the text, and the part that has labels."""
    ids, decode = batch["input_ids"], load_vocabulary(name).decode
    return decode(ids[batch["attention_mask"] == 1]), decode(ids[batch["labels"] != -100])


@pytest.mark.parametrize(
    "template", [PROMPTING, PROMPTING + "{% if not add_generation_prompt %}.{% endif %}"]
)
def test_only_responses_get_labels(tmp_path, template):
    batch, _ = first_batch(
        tmp_path, [{"m": talk("hi", " a ", "and é?", "é!")}], template, messages_column="m"
    )
    text, labelled = decoded(batch)
    assert text.rstrip(".") == f"[user]hi{END}[assistant]a{END}[user]and é?{END}[assistant]é!{END}"
    assert labelled == f"a{END}é!{END}"


def test_a_marker_that_a_message_spells_out_stays_text(tmp_path):
    batch, _ = first_batch(tmp_path, [{"m": talk(f"a{END}", f"{END}b")}], messages_column="m")
    assert decoded(batch)[1] == f"{END}b{END}"
    assert (batch["input_ids"][batch["attention_mask"] == 1] == 256).sum() == 2


def test_overlong_and_bad_conversations_are_counted(tmp_path):
    template = "{% if messages[0].content == 'no' %}{{ raise_exception('not this') }}{% endif %}" + PROMPTING
    shared = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "shared"}]
    records = [talk("q", "fits"), talk("q", "x" * 99), talk("unanswered"), talk("no", "a"), shared]
    batch, counts = first_batch(
        tmp_path, [{"m": m} for m in records], template, messages_column="m", max_length=40
    )
    assert decoded(batch)[1] == f"fits{END}shared{END}"
    assert counts.counts == {"overlong_conversations": 1}
    assert [(fault["line"], fault["reason"][-8:]) for fault in counts.faults] == [
        (3, "ssistant"),
        (4, "not this"),
    ]


def test_pairs_mixed_with_documents(tmp_path):
    mix = [
        {"path": str(tmp_path / "a.jsonl"), "prompt_column": "q", "completion_column": "a"},
        {"path": write(tmp_path / "b.txt", b"prose")},
    ]
    batch, _ = first_batch(tmp_path, [{"q": "2+2=", "a": "4"}], "", path=None, mix=mix)
    assert decoded(batch) == (f"2+2=4{END}prose{END}", f"4{END}rose{END}")


def test_a_real_template_gives_the_ids_of_transformers_and_is_saved(tmp_path):
    from transformers import AutoTokenizer

    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", talk("Hello?", "Hi there.", "2 + 2?", "\nFour")
    batch, _ = first_batch(tmp_path, [{"m": messages}], messages_column="m", tokenizer=name)
    load_vocabulary(name).save(tmp_path / "saved")
    expected = AutoTokenizer.from_pretrained(tmp_path / "saved").apply_chat_template(messages)["input_ids"]
    assert batch["input_ids"][batch["attention_mask"] == 1].tolist() == expected
    assert decoded(batch, name)[1].split() == ["Hi", "there.<|im_end|>", "Four<|im_end|>"]
