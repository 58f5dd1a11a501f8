"""Makes a record of a prompt and its completion, with what the columns beside them add."""

import re
from typing import Any

from paceline.base.values import Json
from paceline.config.data import SourceConfig
from paceline.config.data_text import PROMPT_FIELD
from paceline.data.text import conversation
from paceline.data.text.conversation import BadConversation, holds_messages, message_list, read_message

_LONG_INPUT = 40
_AFTER_AN_INSTRUCTION = ("input", "inputs", "context", "question", "query")


def input_columns(source: SourceConfig) -> list[str]:
    """Those that belong to the prompt: Alpaca's `instruction` and `input`, and Dolly's `context`."""
    if str(source.prompt_column).casefold() in _AFTER_AN_INSTRUCTION:
        return ["instruction", "input"]
    return ["input", "context"] if _is_instruction(source) else ["input"]


def pair_record(row: Json, source: SourceConfig, *, has_template: bool) -> dict[str, str]:
    """`row` holds the cells by column."""
    prompt, completion = (row[str(name)] for name in (source.prompt_column, source.completion_column))
    named = [source.prompt_column, source.completion_column, *format_columns(source)]
    unnamed = {name: cell for name, cell in row.items() if name not in named}
    if has_template and source.prompt_format is None:
        if holds_messages(prompt):
            asked = [each | {"train": False} for each in message_list(prompt, str(source.prompt_column))]
        else:
            asked = [{"role": "user", "content": _prompt(row, unnamed, source)}]
        if holds_messages(completion):
            answer = message_list(completion, str(source.completion_column))
        else:
            answer = [{"role": "assistant", "content": _text(row, source.completion_column)}]
        return conversation.conversation_record(_join_turns(asked, answer), unnamed)
    has_turns = any(conversation.has_content(unnamed.get(name)) for name in conversation.TEMPLATE_COLUMNS)
    if has_turns or holds_messages(prompt) or holds_messages(completion):
        raise BadConversation(
            "it has messages or tools, which need a tokenizer with a chat template, and no prompt_format"
        )
    if not (answer_text := _text(row, source.completion_column)).strip():
        raise BadConversation("an answer is empty")
    system = [_text(row, name) for name in conversation.SYSTEM_COLUMNS if unnamed.get(name)]
    text = "\n\n".join([*system[:1], _prompt(row, unnamed, source)])
    further = {name: "" if row[name] is None else _text(row, name) for name in format_columns(source)}
    return {"prompt": format_prompt(source, text, further), "completion": answer_text}


def format_columns(source: SourceConfig) -> list[str]:
    """Those that `prompt_format` names, other than the prompt's own."""
    return [name for name in source.prompt_fields if name not in ("prompt", source.prompt_column)]


def format_prompt(source: SourceConfig, prompt: str, further: dict[str, str]) -> str:
    fields = further | {"prompt": prompt, source.prompt_column: prompt}
    return PROMPT_FIELD.sub(lambda field: fields.get(field[1], ""), source.prompt_format or "{prompt}")


def _is_instruction(source: SourceConfig) -> bool:
    return str(source.prompt_column).casefold() == "instruction"


def _join_turns(asked: list[Json], answer: list[Json]) -> list[Json]:
    """A completion may be the whole conversation, as in data of preferences."""
    ours, theirs = (
        [(each["role"], each.get("content", "").strip()) for each in map(read_message, side)]
        for side in (asked, answer)
    )
    for stop in range(len(ours), len(theirs)):
        if theirs[stop - len(ours) : stop] == ours:
            return [each | {"train": False} for each in answer[:stop]] + answer[stop:]
    if ours and theirs and theirs[0][0] in ("system", "user") and ours[-1][0] == "user":
        raise BadConversation("its completion starts with another question than its prompt")
    return asked + answer


def _prompt(row: Json, unnamed: Json, source: SourceConfig) -> str:
    may_be_null = unnamed.get("instruction") and row[str(source.prompt_column)] is None
    prompt = "" if may_be_null else _text(row, source.prompt_column)
    beside = {name: _text(row, name) for name in input_columns(source) if name in unnamed}
    added = {
        name: text for name, text in beside.items() if _is_instruction(source) or not _holds(prompt, text)
    }
    if (instruction := added.pop("instruction", "")).strip():
        return "\n\n".join(
            filter(str.strip, [instruction, "" if _holds(instruction, prompt) else prompt, *added.values()])
        )
    return "\n\n".join([prompt, *filter(str.strip, added.values())])


def _holds(prompt: str, text: str) -> bool:
    """Whether the prompt was put together from this input. A short one may be in it by chance."""
    return text in prompt and (
        len(text) >= _LONG_INPUT or bool(re.search(rf"(?m)(^|: ){re.escape(text)}$", prompt))
    )


def _text(row: Json, column: str | None) -> str:
    cell: Any = row[str(column)]
    if cell is None:
        raise BadConversation(f"{column!r} is missing or null")
    if isinstance(cell, bool):
        return str(cell).lower()
    if not isinstance(cell, str | int | float):
        raise BadConversation(f"{column!r} holds {type(cell).__name__}, not text")
    return str(cell)
