"""Finds out what a chat template does with each part of a conversation, by putting a tag in its place."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple, Protocol

from paceline.base.values import Json
from paceline.data.text.conversation import REASONING_KEYS, TEMPLATE_KEYS, has_content

TextRange = tuple[int, int]

_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|.", re.DOTALL)
"""A character, or what may be a special token."""


class Render(Protocol):
    def __call__(self, messages: list[Json], prompt: bool = False) -> str: ...


class MessagePart(NamedTuple):
    message: int
    what: str


def dropped_parts(render: Render, messages: list[Json]) -> list[MessagePart]:
    """Those that the rendering lacks."""
    parts: list[MessagePart] = []

    def tagged(index: int, message: Json) -> Json:
        def tag(what: str) -> str:
            parts.append(MessagePart(index, what))
            return f"^{len(parts) - 1}^"

        return with_tags(message, tag)

    text = render([tagged(index, message) for index, message in enumerate(messages)])
    return [part for number, part in enumerate(parts) if f"^{number}^" not in text]


def with_tags(message: Json, tag: Callable[[str], str] = lambda _: "^^") -> Json:
    """The message with a tag for each part that is not empty. `tag` is told what the part is."""
    changed: Json = {}
    content = message.get("content") or ""
    if (text := content if isinstance(content, str) else content[0]["text"]).strip():
        thought, has_thought, answer = text.rpartition("</think>")
        text = tag(f"the text of {message['role']} messages") if answer.strip() else ""
        if has_thought:
            thought = tag("reasoning") if thought.replace("<think>", "").strip() else ""
            text = f"<think>{thought}</think>{text}"
        changed["content"] = text if isinstance(content, str) else [{"type": "text", "text": text}]
    if message.get("reasoning_content"):
        changed |= dict.fromkeys(message.keys() & REASONING_KEYS, tag("reasoning"))
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [_call_with_tags(call, tag) for call in calls]
    for key in TEMPLATE_KEYS:
        if has_content(message.get(key)):
            changed[key] = tag_texts(message[key], tag(f"the {key!r} of {message['role']} messages"))
    return message | changed


def span_by_prefix(render: Render, messages: list[Json], index: int, text: str) -> TextRange | None:
    """What a turn adds after the generation prompt. None if later turns alter it, or what comes before it."""
    if index == 0:
        return None
    before, after = render(messages[:index], prompt=True), render(messages[: index + 1])
    return (len(before), len(after)) if text.startswith(after) and after.startswith(before) else None


def span_by_probes(
    render: Render, messages: list[Json], index: int, text: str, marker: re.Pattern[str]
) -> TextRange:
    """A turn's own parts, with what stands around them both here and when it is the last turn.

    So it starts where the generation prompt ends, and ends with its end token.
    """
    start, stop = _extent(render, messages, index, text)
    if index:
        previous = _extent(render, messages, index - 1, text)[1]
        prompt = _ending(render, messages[:index], prompt=True)
        start = min(previous + len(_shared_start(text[previous:start], prompt)), start)
    last = render(messages[: index + 1])
    first, after = _extent(render, messages[: index + 1], index, last)
    ending = last[after:]
    if end_token := marker.search(ending):
        # A later turn may repeat a part of this one, as a tool's result does the name of the call.
        ends = [each.end() for each in marker.finditer(text, start, stop) if each[0] == end_token[0]]
        if ends := ends[last.count(end_token[0], first, after) :]:
            return start, ends[0]
    shared = _shared_start(ending, _ending(render, messages[: index + 1], prompt=True))
    shared = _shared_start(shared, text[stop : stop + len(ending) + 64])
    stop += len(shared)
    if marker.match(ending, len(shared)) and (last_token := marker.match(text, stop)):
        has_ended = any(each.end() == len(shared.rstrip()) for each in marker.finditer(shared))
        stop = stop if has_ended else last_token.end()  # Some templates end the last turn with another token.
    return start, stop


def _ending(render: Render, messages: list[Json], *, prompt: bool) -> str:
    """What follows the last message's parts."""
    text = render(messages, prompt=prompt)
    return text[_extent(render, messages, len(messages) - 1, text, prompt)[1] :]


def _extent(render: Render, messages: list[Json], index: int, text: str, prompt: bool = False) -> TextRange:
    """From the first to the last character of `text` that comes from this message's parts."""
    tagged = with_tags(messages[index])
    tagged = tagged if tagged != messages[index] else tagged | {"content": "^0^"}
    other = render([*messages[:index], tagged, *messages[index + 1 :]], prompt=prompt)
    start = _shared_length(text, other)
    return start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])


def _shared_start(one: str, other: str) -> str:
    atoms = _ATOM.findall(one)
    return "".join(atoms[: _shared_length(atoms, _ATOM.findall(other))])


def _shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    unequal = compress(count(), map(ne, one, other))
    return next(unequal, min(len(one), len(other)))


def tag_texts(value: Any, tag: str) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "type" else tag_texts(item, tag) for key, item in value.items()}
    return [tag_texts(item, tag) for item in value] if isinstance(value, list) else tag


def _call_with_tags(call: Json, tag: Callable[[str], str]) -> Json:
    function = call.get("function", call)
    tagged = function | {"name": tag("tool calls")}
    if (arguments := function.get("arguments")) and arguments != "{}":
        value = {"a": tag("tool calls")}
        tagged["arguments"] = json.dumps(value) if isinstance(arguments, str) else value
    return call | {"function": tagged} if "function" in call else tagged
