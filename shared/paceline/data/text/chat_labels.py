"""Turns a conversation into ids, and finds the tokens of its responses.

A response is all that an assistant's message adds after the generation prompt: reasoning, text, tool calls
and the token that ends the turn. A conversation that the template does not render whole is bad. Special
tokens that a message spells out stay text.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import orjson

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.rows import NumpyArray
from paceline.data.text import chat_probes
from paceline.data.text.chat_probes import MessagePart, TextRange, span_by_prefix, span_by_probes
from paceline.data.text.chat_template import ChatTemplate, RenderError
from paceline.data.text.conversation import is_target
from paceline.data.text.vocabulary import Vocabulary

Labelled = tuple[NumpyArray, NumpyArray]
"""Ids, and for each whether it is a target."""

_DROPS = "this chat template drops"
_HIDDEN = "\U0010fffd"


class Chat:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._template = vocabulary, ChatTemplate(vocabulary)
        self._dropped_from_shape = lru_cache(1024)(self._dropped_from_json)
        plain = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        self._needs_parts = not self._renders(plain) and self._renders(_in_parts(plain))
        self._stops_at_next_role = self._lacks_end_token()
        """Whether a turn has no end token, so that the next role's marker ends it, as in GLM."""

    def encode(self, record: dict[str, str]) -> list[Labelled] | str:
        """The whole conversation, or why it is bad.

        Some templates show reasoning only in the last turns. Then the conversation follows again, up to each
        turn whose reasoning is gone, with that turn as the target.
        """
        fields = {key: orjson.loads(record.get(key, "{}")) for key in ("messages", "variables", "as_text")}
        if "special_tokens" not in record:
            fields = self._hide_markers(fields)
        reasons = []
        for messages, variables in _forms(**fields):
            try:
                return self._encode(self._in_form(messages), variables)
            except RenderError as error:
                reasons.append(str(error))
        return next((reason for reason in reasons if reason.startswith(_DROPS)), reasons[0])

    def ask(self, question: str) -> list[int]:
        """The ids of a conversation up to where the answer to its first message starts."""
        messages = self._hide_markers([{"role": "user", "content": question}])
        try:
            text = self._template.render({}, self._in_form(messages), prompt=True)
        except RenderError as error:
            raise InputError(f"cannot ask {question!r}: {error}") from None
        return list(self.tokenize(text)[0].tolist())

    def render(self, messages: list[Json]) -> str:
        return self._template.render({}, self._in_form(messages))

    def find_responses(self, messages: list[Json]) -> list[TextRange]:
        """In `render(messages)`. There are none if that drops anything."""
        targets = [index for index, message in enumerate(messages) if is_target(message)]
        text, messages = self.render(messages), self._in_form(messages)
        return [] if self._dropped(messages, {}) else self._responses(messages, targets, {}, text)

    def keeps_turns(self, roles: tuple[str, ...]) -> bool:
        """Whether the template renders every message, and leaves each answer as it is when more follows."""
        if self._stops_at_next_role and "assistant" in roles[:-1]:
            return False
        render = partial(self._template.render, {})
        messages = [{"role": role, "content": "text"} for role in roles]
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        with suppress(RenderError):
            spans = (span_by_prefix(render, messages, index, render(messages)) for index in answers)
            return not chat_probes.dropped_parts(render, messages) and all(spans)
        return True  # It is a bad record in any case.

    def _renders(self, messages: list[Json]) -> bool:
        with suppress(RenderError):
            return not self._dropped(messages, {})
        return False

    def _in_form(self, messages: list[Json]) -> list[Json]:
        return _in_parts(messages) if self._needs_parts else messages

    def _lacks_end_token(self) -> bool:
        messages = [{"role": role, "content": f"^{at}^"} for at, role in enumerate(("user", "assistant") * 2)]
        messages = self._in_form(messages)
        with suppress(RenderError):
            text = self._template.render({}, messages)
            ((_, stop),) = self._spans(messages, [1], {}, text)
            end = self._vocabulary.marker.search(text, text.find("^1^"))
            return end is not None and stop <= end.start() < text.find("^2^")
        return False

    def _encode(self, messages: list[Json], variables: Json) -> list[Labelled]:
        targets = [index for index, message in enumerate(messages) if is_target(message)]
        sequences = [(messages, targets)]
        for part in sorted(self._dropped(messages, variables), key=lambda part: part.what != "tool calls"):
            shorter = messages[: part.message + 1]
            if part.what != "reasoning" or part in self._dropped(shorter, variables):
                raise RenderError(f"{_DROPS} {part.what}; use a tokenizer whose template has them")
            if part.message in targets:
                sequences.append((shorter, [part.message]))
        return [self._label(*sequence, variables) for sequence in sequences]

    def _dropped(self, messages: list[Json], variables: Json) -> list[MessagePart]:
        """The answer depends only on a conversation's shape, which many share."""
        return self._dropped_from_shape(orjson.dumps([list(map(chat_probes.with_tags, messages)), variables]))

    def _dropped_from_json(self, shape: bytes) -> list[MessagePart]:
        messages, variables = orjson.loads(shape)
        render = partial(self._template.render, variables)
        dropped = chat_probes.dropped_parts(render, messages)
        for tool in variables.get("tools") or ():
            name = tool.get("function", tool).get("name") or tool.get("type") or ""
            if orjson.dumps(name)[1:-1].decode() not in render(messages):
                return [*dropped, MessagePart(0, "tool definitions")]
        if documents := variables.get("documents"):
            text = self._template.render(
                variables | {"documents": chat_probes.tag_texts(documents, "^d^")}, messages
            )
            return dropped if "^d^" in text else [*dropped, MessagePart(0, "documents")]
        return dropped

    def _spans(self, messages: list[Json], targets: list[int], variables: Json, text: str) -> list[TextRange]:
        render = partial(self._template.render, variables)
        spans = [span for index in targets if (span := span_by_prefix(render, messages, index, text))]
        if len(spans) == len(targets):
            return spans
        return [span_by_probes(render, messages, at, text, self._vocabulary.marker) for at in targets]

    def _label(self, messages: list[Json], targets: list[int], variables: Json) -> Labelled:
        text = self._template.render(variables, messages)
        ids, ends = self.tokenize(text)
        labelled = np.zeros(len(ids), np.bool_)
        for start, stop in self._responses(messages, targets, variables, text):
            labelled |= (start < ends) & (ends <= stop)
        if not labelled.any():
            raise RenderError("the chat template renders no response for it")
        return ids, labelled

    def _responses(
        self, messages: list[Json], targets: list[int], variables: Json, text: str
    ) -> list[TextRange]:
        def end_of(stop: int) -> int:
            role = self._stops_at_next_role and self._vocabulary.marker.search(text, stop)
            return role.end() if role and not text[stop : role.start()].strip() else stop

        return [(start, end_of(stop)) for start, stop in self._spans(messages, targets, variables, text)]

    def _hide_markers(self, value: Any) -> Any:
        """Break each marker with a character that `tokenize` takes out again."""
        if isinstance(value, str):
            return self._vocabulary.marker.sub(lambda found: found[0][0] + _HIDDEN + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._hide_markers(item) for key, item in value.items()}
        return list(map(self._hide_markers, value)) if isinstance(value, list) else value

    def tokenize(self, text: str) -> tuple[NumpyArray, NumpyArray]:
        """Ids, and the offset in `text` at which each token ends."""
        if _HIDDEN not in text:
            encoding = self._vocabulary.marked_tokenizer.encode(text, add_special_tokens=False)
            return np.array(encoding.ids, np.uint32), np.array([end for _, end in encoding.offsets], np.int64)
        ids: list[int] = []
        ends: list[int] = []
        start = 0
        for marker in [*self._vocabulary.marker.finditer(text), None]:
            kept = [at for at in range(start, marker.start() if marker else len(text)) if text[at] != _HIDDEN]
            plain = "".join(text[at] for at in kept)
            encoding = self._vocabulary.text_tokenizer.encode(plain, add_special_tokens=False)
            ids += encoding.ids
            ends += [kept[max(end - 1, 0)] + 1 for _, end in encoding.offsets]
            if marker:
                ids.append(self._vocabulary.marked_tokenizer.token_to_id(marker[0]))
                ends.append(start := marker.end())
        return np.array(ids, np.uint32), np.array(ends, np.int64)


def _forms(messages: list[Json], variables: Json, as_text: list[Json]) -> Iterator[tuple[list[Json], Json]]:
    """The conversation as it is, and then as other templates need it."""
    yield messages, variables
    messages = [{"content": "", **message} for message in messages]
    yield messages, variables
    for respell in (_arguments_as_object, _arguments_as_text):
        yield [_respell_calls(message, respell) for message in messages], variables
    if as_text:
        yield as_text, variables | {"tools": None}


def _in_parts(messages: list[Json]) -> list[Json]:
    return [each | {"content": [{"type": "text", "text": each.get("content", "")}]} for each in messages]


def _respell_calls(message: Json, respell: Callable[[Any], Any]) -> Json:
    functions = [(call, call.get("function", call)) for call in message.get("tool_calls", ())]
    calls = [
        call | {"function": function | {"arguments": respell(function.get("arguments", {}))}}
        for call, function in functions
    ]
    return message | {"tool_calls": calls} if calls else message


def _arguments_as_object(arguments: Any) -> Any:
    with suppress(ValueError):
        return orjson.loads(arguments)
    return arguments


def _arguments_as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
