"""Nothing in a conversation is dropped, or left without its labels."""

import csv
import io
import json
import random
import re
from itertools import groupby

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from paceline import Loader
from paceline.base.errors import InputError
from paceline.data.text.chat_labels import Chat
from paceline.data.text.conversation import conversation_record
from paceline.data.text.plain_chats import PlainChats
from paceline.data.text.vocabulary import load_vocabulary
from tests.data.chat_templates import BODY, END, FAMILIES, MARKERS, each, prompting
from tests.data.samples import write

CHATML = FAMILIES["chatml"]
NO_TOOLS = each("<|s|>{{ m.role }}\n{{ m.content + '<|e|>' }}") + prompting("<|s|>assistant\n")
TOOL = {"type": "function", "function": {"name": "wind", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "wind", "arguments": {"at": "col", "hours": 3}}}
CALLED = '<call>wind {"at": "col", "hours": 3}</call>'


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED = [said("user", "Far?"), said("assistant", "No.")]
WITH_CALL = [
    said("system", "Be brief."),
    said("user", "Wind?"),
    {"role": "assistant", "tool_calls": [CALL]},
    said("tool", "calm"),
    said("assistant", "Calm."),
    said("user", "Thanks"),
    said("assistant", "Ride on."),
]


@pytest.fixture
def tokenizer(tmp_path):
    def make(template, **config):
        folder = tmp_path / "tokenizer"
        load_vocabulary("bytes").save(folder)
        made = AutoTokenizer.from_pretrained(folder)
        made.add_tokens(MARKERS, special_tokens=True)
        made.backend_tokenizer.save(str(folder / "tokenizer.json"))
        named = {"bos_token": "<bos>", "sep_token": "<|s|>", "extra_special_tokens": {"turn_token": "<|e|>"}}
        settings = json.loads((folder / "tokenizer_config.json").read_text()) | named | config
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return make


@pytest.fixture
def rows(tmp_path, tokenizer):
    """Each row as its text, with what has labels in braces of its own."""

    def read(*records, template=CHATML, file=None, **keys):
        path = file or write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)).encode())
        keys = keys if keys.keys() & {"prompt_column", "text_column"} else {"messages_column": "m", **keys}
        loader = Loader(
            path, tokenizer=tokenizer(template), shuffle=False, packing="pad", on_bad_record="stop", **keys
        )
        batch, decode = loader.get_batch(), load_vocabulary(loader.config.tokenizer).decode
        read.ids, texts = [], []
        for ids, mask, labels in zip(
            batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True
        ):
            read.ids.append(ids[mask == 1].tolist())
            runs = groupby(zip(read.ids[-1], labels.tolist(), strict=False), lambda pair: pair[1] != -100)
            texts.append(
                "".join(("⟦{}⟧" if has else "{}").format(decode(i for i, _ in run)) for has, run in runs)
            )
        return texts

    return read


def targets(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_ids_of_transformers_and_labels_each_answer(rows, tmp_path, family):
    (text,) = rows({"m": WITH_CALL, "tools": [TOOL]}, template=FAMILIES[family])
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert rows.ids == [theirs.apply_chat_template(WITH_CALL, tools=[TOOL])["input_ids"]]
    end = r"(<\|calls_end\|>)?<\|(e|endoftext|call|return)\|>\n?"
    for target, answer in zip(targets(text), [CALLED, "Calm.", "Ride on."], strict=True):
        assert re.fullmatch(f"(<think></think>)?{re.escape(answer)}{end}", target)


def test_reasoning_that_a_template_drops_from_earlier_turns_gets_a_row_of_its_own(rows):
    turns = [
        *(said("user", "1+1"), said("assistant", "2", reasoning="add")),
        *(said("user", "2*2"), said("assistant", "4", thinking="double")),
    ]
    whole, earlier = rows({"m": turns}, template=FAMILIES["thinking in the last turns"])
    assert targets(whole) == ["2<|e|>\n", "<think>double</think>4<|e|>\n"]
    assert targets(earlier) == ["<think>add</think>2<|e|>\n"]


@pytest.mark.parametrize(
    ("record", "template", "reason"),
    [
        ({"m": WITH_CALL}, NO_TOOLS, "drops tool calls"),
        ({"m": ASKED, "tools": [TOOL]}, NO_TOOLS, "drops tool definitions"),
        ({"m": [ASKED[0], said("assistant", "No.", reasoning_content="hm")]}, CHATML, "drops reasoning"),
        (
            {"m": [ASKED[0], said("assistant", "<think>hm</think>No.")]},
            FAMILIES["thinking in the last turns"],
            "drops reasoning",
        ),
        (
            {"m": ASKED, "system": "Be brief."},
            each("{% if m.role != 'system' %}{{ m.content }}{% endif %}"),
            "drops the text of system messages",
        ),
        ({"m": [said("narrator", "Once"), *ASKED]}, CHATML, "unknown role .'narrator'"),
        ({"m": [said("user", [{"type": "image_url", "image_url": {}}]), ASKED[1]]}, CHATML, "not text"),
        ({"m": [ASKED[0], said("assistant", "No.", weight=0)]}, CHATML, "marked as no target"),
        ({"m": [ASKED[0], said("assistant", "No.", weight=0.3)]}, CHATML, "neither 0 nor 1"),
        ({"m": [ASKED[0], said("assistant", "No.", mask=1)]}, CHATML, "give it a weight"),
        ({"m": [ASKED[0], said("assistant", " "), *ASKED]}, CHATML, "an answer is empty"),
        ({"m": [ASKED[0], said("assistant", float("nan"))]}, CHATML, "no content"),
        ({"m": [ASKED[0], said("assistant", "No.", reasoning={"a": "b"})]}, CHATML, "not text"),
        (
            {"m": [ASKED[0], said("assistant", "", function_calls="f()")]},
            CHATML,
            "drops the 'function_calls'",
        ),
        ({"m": [said("system", "S", tools=[TOOL]), *ASKED]}, CHATML, "drops the 'tools' of system"),
        ({"m": [said("system", "S", functions="[1]"), *ASKED]}, CHATML, "drops the 'functions' of system"),
        ({"m": ASKED, "documents": [{"text": "A map"}]}, CHATML, "drops documents"),
        ({"m": ASKED, "tools": [{"function": "wind"}]}, CHATML, "not a list of definitions"),
        ({"m": ASKED, "chat_template_kwargs": {"tools": ["wind"]}}, CHATML, "not a list of definitions"),
    ],
)
def test_what_cannot_be_kept_makes_a_bad_record(rows, record, template, reason):
    with pytest.raises(InputError, match=reason):
        rows(record, template=template)


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"weight": 0.0},
        {"loss": False},
        {"train": False},
        {"loss_mask": 0},
        {"step_loss_mask": 0},
        {"mask": True},
    ],
)
def test_a_marked_turn_is_seen_and_is_no_target(rows, mark):
    (text,) = rows({"m": [ASKED[0], said("assistant", "Yes.", **mark), *ASKED]})
    assert "Yes." in text and targets(text) == ["No.<|e|>\n"]


@pytest.mark.parametrize(
    "record",
    [
        {
            "m": [
                {"from": "System", "value": "S"},
                {"from": "Human", "value": "Far?"},
                {"from": "GPT", "value": "No."},
            ]
        },
        {"m": [said("developer", "S"), said("human", "Far?"), said("model", "No.")]},
        {"m": ASKED, "system": "S"},
        {"m": ASKED, "system": float("nan"), "system_message": "S"},
        {"m": [ASKED[0], said("assistant", "", refusal="No.")], "system": "S"},
        {"m": [said("system", "S"), *ASKED], "system": "S", "tools": "[]"},
        {
            "m": [said("user", [{"type": "text", "text": "Fa"}, {"type": "text", "text": "r?"}]), ASKED[1]],
            "system": "S",
        },
        {"m": {"role": ["system", "user", "assistant"], "content": ["S", "Far?", "No."]}},
    ],
)
def test_spellings_of_one_conversation(rows, record):
    assert rows(record) == ["<|s|>system\nS<|e|>\n<|s|>user\nFar?<|e|>\n<|s|>assistant\n⟦No.<|e|>\n⟧"]


@pytest.mark.parametrize(
    "calls",
    [{"toolCalls": [CALL]}, {"function_calls": [CALL["function"]]}, {"functionCall": CALL["function"]}],
)
def test_spellings_of_a_call(rows, calls):
    (text,) = rows({"m": [ASKED[0], said("assistant", "", **calls)]})
    assert targets(text) == [f"{CALLED}<|e|>\n"]


def test_spellings_of_tools(rows):
    expected = rows({"m": ASKED, "tools": [TOOL]})
    assert rows({"m": ASKED, "tools": [TOOL | {"function": json.dumps(TOOL["function"])}]}) == expected
    assert rows({"m": ASKED, "chat_template_kwargs": {"tools": [TOOL]}}) == expected
    nested = rows({"a": {"m": ASKED}}, {"a": {"m": ASKED, "tools": [TOOL]}}, messages_column="a.m")
    assert nested[1:] == expected


def test_what_a_template_renders_as_it_is_stays(rows):
    template = "{{ documents[0].text if documents }}" + each(
        "{{ m.content }}{{ m.functions }}{{ m.function_calls }}<|e|>"
    )
    turns = [said("system", "S", functions="f"), ASKED[0], said("assistant", None, function_calls="f()")]
    assert rows({"m": turns, "documents": [{"text": "D"}]}, template=template) == [
        "DSf<|e|>Far?<|e|>⟦f()<|e|>⟧"
    ]


def test_labels_end_with_a_call_whose_name_the_result_repeats(rows):
    result = "{% if m.role == 'tool' %}{{ messages[loop.index0 - 1].tool_calls[0].function.name }}{% endif %}"
    template = FAMILIES["channels"].replace("{{ m.role }}:", result + "{{ m.role }}:")
    (text,) = rows({"m": WITH_CALL}, template=template)
    assert targets(text) == [f"{CALLED}<|call|>", "Calm.<|e|>", "Ride on.<|return|>"]


def test_with_no_end_token_the_marker_of_the_next_role_is_a_target(rows):
    template = each("<|{{ m.role }}|>" + BODY) + prompting("<|assistant|>")
    (text,) = rows({"m": WITH_CALL}, template=template)
    assert targets(text) == [f"{CALLED}<|tool|>", "Calm.<|user|>", "Ride on."]


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda turns: repr(turns).replace("}, {", "}\n {")])
def test_messages_in_a_cell_of_a_table(rows, tmp_path, spell):
    out = io.StringIO()
    csv.writer(out).writerows([["m"], [spell(ASKED)]])
    assert rows(file=write(tmp_path / "a.csv", out.getvalue().encode())) == rows({"m": ASKED})


def test_parquet_adds_no_keys_to_messages_or_arguments(rows, tmp_path):
    other = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "x", "arguments": {"y": 1}}}],
    }
    records = [{"m": WITH_CALL}, {"m": [ASKED[0], other]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert rows(file=tmp_path / "a.parquet") == rows(*records)


def test_sharegpt_calls_are_targets_whether_the_template_has_tools_or_not(rows):
    spelt = json.dumps(CALL["function"])
    turns = [("human", "Wind?"), ("function_call", spelt), ("observation", "calm"), ("gpt", "Calm.")]
    record = {
        "m": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps([TOOL["function"]]),
    }
    (native,), (plain,) = rows(record), rows(record, template=NO_TOOLS)
    assert native.startswith(f"tools: {json.dumps([TOOL])}")
    assert targets(native) == [f"{CALLED}<|e|>\n", "Calm.<|e|>\n"]
    assert '"parameters"' in plain and "<|s|>tool\ncalm" in plain
    assert targets(plain) == [f"{spelt}<|e|>", "Calm.<|e|>"]


def test_templates_that_need_another_form_get_it(rows):
    in_parts = each("{% for p in m.content %}{{ p.text }}{% endfor %}<|e|>")
    assert rows({"m": ASKED}, template=in_parts) == ["Far?<|e|>⟦No.<|e|>⟧"]
    by_key = each(
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
        "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}{% endfor %}<|e|>"
    )
    call = {"role": "assistant", "function_call": {"name": "wind", "arguments": '{"at": "col"}'}}
    assert rows({"m": [ASKED[0], call]}, template=by_key) == ["Far?<|e|>⟦wind at=col<|e|>⟧"]


PAIR = {"prompt_column": "instruction", "completion_column": "output"}


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        ({"instruction": "Far?", "input": "", "output": "No."}, ASKED),
        ({"instruction": ASKED[:1], "output": ASKED[1:]}, ASKED),
        ({"instruction": ASKED[:1], "output": ASKED}, ASKED),
        ({"instruction": "Far?", "output": [said("system", "S"), *ASKED]}, [said("system", "S"), *ASKED]),
        ({"instruction": "Far?", "input": float("nan"), "system": float("nan"), "output": "No."}, ASKED),
        (
            {"instruction": "Add", "input": 2, "output": 4.5},
            [said("user", "Add\n\n2"), said("assistant", "4.5")],
        ),
        (
            {"instruction": [*ASKED, ASKED[0]], "output": "No!"},
            [ASKED[0], said("assistant", "No.", weight=0), ASKED[0], said("assistant", "No!")],
        ),
        (
            {"instruction": "Far?", "output": "No.", "system": "S", "history": [["Far?", "No."]]},
            [said("system", "S"), *ASKED, *ASKED],
        ),
    ],
)
def test_a_pair_goes_through_the_template(rows, record, turns):
    assert rows(record, **PAIR) == rows({"m": turns})


@pytest.mark.parametrize("template", [CHATML, ""])
@pytest.mark.parametrize("output", ["", float("nan")])
def test_a_pair_with_no_completion_is_a_bad_record(rows, tmp_path, template, output):
    path = write(tmp_path / "a.json", json.dumps([{"instruction": "Far?", "output": output}]).encode())
    with pytest.raises(InputError, match=r"is empty|missing or null"):
        rows(file=path, template=template, **PAIR)


def test_a_completion_for_another_question_is_a_bad_record(rows):
    with pytest.raises(InputError, match="another question"):
        rows({"instruction": "Near?", "output": ASKED}, **PAIR)


def test_an_input_is_left_out_only_where_the_prompt_was_made_from_it(rows):
    records = [
        {"q": "Far"},
        {"q": "Is a cat a noun", "Input": "cat"},
        {"q": "Word: cat\nNoun?", "input": "cat"},
    ]
    found = rows(
        *(each | {"a": "."} for each in records), prompt_column="q", completion_column="a", template=""
    )
    assert [text.partition("⟦")[0] for text in found] == ["Far", "Is a cat a noun\n\ncat", "Word: cat\nNoun?"]


def test_an_instruction_comes_before_an_input_that_is_named_as_the_prompt(rows):
    records = [{"input": "2, 3"}, {"input": ""}, {"input": None}, {"input": "Task: Add\n2, 3"}]
    pairs = (each | {"instruction": "Add", "output": "5"} for each in records)
    found = rows(*pairs, prompt_column="input", completion_column="output", template="")
    assert [text.partition("⟦")[0] for text in found] == ["Add\n\n2, 3", "Add", "Add", "Task: Add\n2, 3"]
    whole = {"instruction": "Answer this: Why?", "question": "Why?", "output": "So"}
    assert (
        rows(whole, prompt_column="question", completion_column="output", template="")[0].count("Why?") == 1
    )


def test_a_pair_in_a_format_of_ones_own_or_with_no_template(rows):
    record = {"instruction": "Add {it}", "input": "2", "output": 4, "topic": "sums"}
    own = rows(record, **PAIR, prompt_format="[{topic}] {prompt} ({input}) = ")
    assert own == [f"[sums] Add {{it}} (2) = ⟦4{END}⟧"]
    assert rows(record, **PAIR, template="") == [f"Add {{it}}\n\n2⟦4{END}⟧"]


def test_a_template_in_a_file_wins_and_is_part_of_the_digest(rows, tokenizer):
    folder = tokenizer(CHATML, chat_template="stale")
    before = load_vocabulary(str(folder))
    (folder / "chat_template.jinja").write_text(NO_TOOLS)
    assert before.chat_template == CHATML
    assert load_vocabulary(str(folder)).digest != before.digest


def test_a_template_for_tools_serves_the_records_that_have_some(rows, tmp_path):
    write(tmp_path / "tokenizer/additional_chat_templates/tool_use.jinja", CHATML.encode())
    plain, with_tools = rows({"m": ASKED}, {"m": ASKED, "tools": [TOOL]}, template=NO_TOOLS)
    assert plain.startswith("<|s|>user") and with_tools.startswith("tools: ")


def test_text_that_is_full_of_markers_needs_a_decision(rows):
    templated = {"t": f"<|s|>user\nFar?<|e|><|s|>assistant\nNo.{END}"}
    with pytest.raises(InputError, match='special_tokens = "ids"'):
        rows(templated, text_column="t")
    assert rows(templated, text_column="t", special_tokens="ids") == [f"⟦{templated['t']}⟧"]
    assert sum(id_ > 255 for id_ in rows.ids[0]) == 4
    rows(templated, text_column="t", special_tokens="text")
    assert sum(id_ > 255 for id_ in rows.ids[0]) == 1
    rows({"t": "the token <|e|> ends a turn"}, text_column="t")
    assert sum(id_ > 255 for id_ in rows.ids[0]) == 1


@pytest.mark.parametrize("family", [*FAMILIES, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_quick_way_gives_the_same_ids_and_labels(tokenizer, family):
    vocabulary = load_vocabulary(str(tokenizer(FAMILIES[family])) if family in FAMILIES else family)
    chat, draw = Chat(vocabulary), random.Random(0)
    words = ["a", "far", " ", "\n", "\xe9", "e\u0301", "\u65e5\u672c", "\U0001f600", "<", "1", "\xad", "\r\n"]

    def conversation():
        roles = ["system"] * draw.randrange(2) + ["user", "assistant"] * draw.randint(1, 3)
        return conversation_record([said(role, "b".join(draw.choices(words, k=4))) for role in roles], {})

    records = [conversation() for _ in range(60)]
    quick = PlainChats(vocabulary, chat, fast=True).encode(records, 0)
    assert len(quick) > 30
    for index, encoded in quick.items():
        np.testing.assert_array_equal(encoded, chat.encode(records[index]))
