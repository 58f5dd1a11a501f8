"""A position in the data holds only under the rules that its files were read by.

A listed file and a Loader's state name their rules. Under rules 1, a table's `?` is a bad record, a missing
label is 0, and only an exact copy of a header is passed over; those files are still read so. Where rules 2
make other rows of a text, or find other columns, the position has no meaning any more, and is refused.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.formats.base import RULES, File, Query, all_files, with_files
from paceline.data.formats.dispatch import read_rows
from paceline.data.listing.list_files import open_sources
from paceline.data.text.conversation import holds_messages

_PLAIN_ROLES = {
    ("role", "content"): ("system", "user", "assistant"),
    ("from", "value"): ("system", "human", "gpt", "user", "assistant"),
}


def rules_of(listing: Json) -> int:
    return min((file.rules for file in all_files(listing)), default=RULES)


def under_first_rules(listing: Json) -> Json:
    """A new listing, for a Loader's state that names no rules."""
    pin = listing["pin"] and listing["pin"] | {"digest": listing["pin"]["digest"].partition("-")[0]}
    return with_files(listing, lambda file: replace(file, rules=1)) | {"pin": pin}


def check_rules(config: DataConfig, listing: Json) -> None:
    """For going on from a position in `listing`."""
    for source in open_sources(config, listing):
        for file in source.files:
            if file.rules < RULES and (change := next(_changes(source.query, file), None)):
                raise InputError(
                    f"this began under an earlier Paceline, which read {file.path} otherwise: {change}. "
                    "So it cannot go on with the same batches. Finish it with that Paceline, or start anew; "
                    "train.init_from takes over a run's weights."
                )


def _changes(query: Query, file: File) -> Iterator[str]:
    layout, source = file.layout, query.source
    has_other_header = "header_row" in layout and layout.get("header") != bool(source.header)
    if layout.get("runs") or "separator" in layout or (source.columns and has_other_header):
        yield "its records or columns were cut at other places"
    if not source.has_responses:
        return
    from paceline.data.text.chat_labels import Chat
    from paceline.data.text.vocabulary import load_vocabulary

    vocabulary = load_vocabulary(query.config.tokenizer)
    if source.prompt_column and vocabulary.chat_template:
        yield "pairs did not go through the chat template"
    if vocabulary.templates_in_config not in ({}, vocabulary.templates):
        yield "it took the template in tokenizer_config.json, and not chat_template.jinja"
    shapes: set[tuple[str, ...]] = set()
    for row in read_rows(query, file):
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
            elif roles not in shapes and not Chat(vocabulary).keeps_turns(roles):
                yield "it gave other labels under this chat template"
            shapes.add(roles or ())


def _plain_roles(cell: Any) -> tuple[str, ...] | None:
    """If every message is just a usual role and a text."""
    with suppress(ValueError, TypeError, AttributeError, KeyError):
        roles = []
        for message in orjson.loads(cell) if isinstance(cell, str) else cell:
            role, content = keys = ("role", "content") if "role" in message else ("from", "value")
            further = [key for key in message.keys() - {*keys, "name"} if message[key] is not None]
            roles.append({"human": "user", "gpt": "assistant"}.get(message[role], message[role]))
            is_empty = not message[content].strip() and roles[-1] == "assistant"
            is_plain = message[role] in _PLAIN_ROLES[keys] and "</think>" not in message[content]
            if further or is_empty or not is_plain:
                return None
        return tuple(roles)
    return None
