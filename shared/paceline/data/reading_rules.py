"""A position in the data holds only under the rules that its files were read by.

A listed file and a Loader's state name their rules. Under rules 1, a table's `?` is a bad record, a missing
label is 0, and only an exact copy of a header is passed over; those files are still read so. Where rules 2
make other rows of a text, or find other columns, the position has no meaning any more, and is refused.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.formats.base import File, Query
from paceline.data.kinds import kind_of
from paceline.data.listing import RULES, files_of
from paceline.data.text.conversation import holds_messages
from paceline.data.units import read_cells

_PLAIN_ROLES = {
    ("role", "content"): ("system", "user", "assistant"),
    ("from", "value"): ("system", "human", "gpt", "user", "assistant"),
}


def rules_of(listing: Json) -> int:
    return min((file.rules for source in listing["sources"] for file in files_of(source)), default=RULES)


def under_first_rules(listing: Json) -> Json:
    """A new listing, for a Loader's state that names no rules."""
    pin = listing["pin"] and listing["pin"] | {"digest": listing["pin"]["digest"].partition("-")[0]}
    sources = [
        each | {"files": [file | {"rules": 1} for file in each["files"]]} for each in listing["sources"]
    ]
    return listing | {"pin": pin, "sources": sources}


def check_rules(config: DataConfig, listing: Json) -> None:
    """For going on from a position in `listing`."""
    kind, entries = kind_of(config), config.sources(listing["split"])
    for source in listing["sources"]:
        query = kind.query(entries[source["entry"]])
        for file in files_of(source):
            if file.rules < RULES and (change := next(_changes(query, file), None)):
                raise InputError(
                    f"this began under an earlier Paceline, which read {file.path} otherwise: {change}. "
                    "So it cannot go on with the same batches. Finish it with that Paceline, or start anew; "
                    "train.init_from takes over a run's weights."
                )


def _changes(query: Query, file: File) -> Iterator[str]:
    layout, source = file.layout, query.source
    if (
        layout.get("runs")
        or "separator" in layout
        or (source.columns and layout.get("header") != bool(source.header) and "header_row" in layout)
    ):
        yield "its records or columns were cut at other places"
    if not source.has_responses:
        return
    from paceline.data.vocabulary import load_vocabulary

    vocabulary = load_vocabulary(query.config.tokenizer)
    if source.prompt_column and vocabulary.chat_template:
        yield "pairs did not go through the chat template"
    if vocabulary.templates_in_config not in ({}, vocabulary.templates):
        yield "it took the template in tokenizer_config.json, and not chat_template.jinja"
    shapes: set[tuple[str, ...]] = set()
    for row in _rows(query, file):
        if any(cell not in (None, "", "[]", []) for cell in row[len(query.columns) :] if cell is not row[0]):
            yield "it left out columns such as input, system and tools"
        if source.prompt_column:
            if any(isinstance(cell, int | float) for cell in row[:2]):
                yield "it skipped pairs that hold numbers"
            elif isinstance(row[1], str) and not row[1].strip():
                yield "it trained on empty completions"
        elif holds_messages(row[0]):
            if (roles := _plain_roles(row[0])) is None:
                yield "it did not understand every role, mark, part or tool call"
            elif roles not in shapes and not _keeps_turns(vocabulary, roles):
                yield "it gave other labels under this chat template"
            shapes.add(roles or ())


def _rows(query: Query, file: File) -> Iterator[tuple[Any, ...]]:
    for unit in range(file.used_units):
        for cells in read_cells(query, file, unit):
            yield from zip(*cells.columns, strict=True)


def _plain_roles(cell: Any) -> tuple[str, ...] | None:
    """If every message is just a usual role and a text."""
    with suppress(ValueError, TypeError, AttributeError, KeyError):
        roles = []
        for message in orjson.loads(cell) if isinstance(cell, str) else cell:
            role, content = keys = ("role", "content") if "role" in message else ("from", "value")
            further = [key for key in message.keys() - {*keys, "name"} if message[key] is not None]
            if (
                further
                or message[role] not in _PLAIN_ROLES[keys]
                or not isinstance(message[content], str)
                or "</think>" in message[content]
                or (message[role] in ("assistant", "gpt") and not message[content].strip())
            ):
                return None
            roles.append({"human": "user", "gpt": "assistant"}.get(message[role], message[role]))
        return tuple(roles)
    return None


def _keeps_turns(vocabulary: Any, roles: tuple[str, ...]) -> bool:
    """Whether the template renders every message, and leaves each answer as it is when more follows."""
    from paceline.data.text.chat import Chat
    from paceline.data.text.chat_probes import dropped_parts, span_by_prefix
    from paceline.data.text.chat_template import ChatTemplate, RenderError

    render = partial(ChatTemplate(vocabulary).render, {})
    messages = [{"role": role, "content": "text"} for role in roles]
    answers = [index for index, role in enumerate(roles) if role == "assistant"]
    if "assistant" in roles[:-1] and Chat(vocabulary).stops_at_next_role:
        return False
    with suppress(RenderError):
        return not dropped_parts(render, messages) and all(
            span_by_prefix(render, messages, index, render(messages)) for index in answers
        )
    return True  # It is a bad record under any rules.
