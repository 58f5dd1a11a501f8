"""The quick way for the usual conversation, whose messages are only text. It gives what `Chat` gives.

`Chat` renders a conversation twice for each answer, to find it. Here that is done once for each order of
roles, with tags for the texts. A conversation whose own rendering is that one with the tags filled in has its
answers in the same places. Any other is left to `Chat`.
"""

import re
from bisect import bisect_right
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import orjson

from paceline.data.text.chat_labels import Chat, Labelled
from paceline.data.text.chat_probes import TextRange
from paceline.data.text.chat_template import RenderError
from paceline.data.text.token_ends import TokenEnds
from paceline.data.text.vocabulary import Vocabulary

_TAG = re.compile(r"a\^(\d+)\^z")
_PLAIN_KEYS = {"role", "content"}


class _Pattern(NamedTuple):
    """What a template makes of an order of roles."""

    between: list[str]
    """What comes before each message's text, and last what follows them all."""
    bounds: list[tuple[int, int]]
    """Each answer's start and stop: a place in the tagless text, and how many messages' texts precede it."""

    def find_responses(self, texts: list[str], rendered: str) -> list[TextRange] | None:
        """Many templates strip a message."""
        for each in (texts, list(map(str.strip, texts))):
            if "".join(chain.from_iterable(zip(self.between, [*each, ""], strict=True))) == rendered:
                before = [0, *accumulate(map(len, each))]
                places = [place + before[count] for place, count in self.bounds]
                return list(zip(places[::2], places[1::2], strict=True))
        return None


class PlainChats:
    def __init__(self, vocabulary: Vocabulary, chat: Chat, *, fast: bool) -> None:
        self._marker, self._chat = vocabulary.marker, chat
        self._tokens = TokenEnds(vocabulary, chat.tokenize, fast=fast)
        self._pattern_of = lru_cache(1024)(self._find_pattern)

    def encode(self, records: list[Any], seed: int) -> dict[int, list[Labelled]]:
        """Those of the records that are plain conversations, by index."""
        plain = {index: found for index, record in enumerate(records) if (found := self._render(record))}
        tokens = self._tokens.encode([text for text, _ in plain.values()], seed)
        encoded = {}
        for (index, (_, spans)), (ids, ends) in zip(plain.items(), tokens, strict=True):
            labelled = np.zeros(len(ids), np.bool_)
            for start, stop in ends.searchsorted(spans, side="right").tolist():
                labelled[start:stop] = True
            if labelled.any():
                encoded[index] = [(ids, labelled)]
        return encoded

    def _render(self, record: Any) -> tuple[str, list[TextRange]] | None:
        if not (isinstance(record, dict) and record.keys() == {"messages"}):
            return None
        messages = orjson.loads(record["messages"])
        if any(each.keys() != _PLAIN_KEYS for each in messages):
            return None
        texts = [each["content"] for each in messages]
        if any(not text.strip() or "</think>" in text or self._marker.search(text) for text in texts):
            return None
        with suppress(RenderError):
            if pattern := self._pattern_of(tuple(each["role"] for each in messages)):
                rendered = self._chat.render(messages)
                return (rendered, spans) if (spans := pattern.find_responses(texts, rendered)) else None
        return None

    def _find_pattern(self, roles: tuple[str, ...]) -> _Pattern | None:
        messages = [{"role": role, "content": f"a^{index}^z"} for index, role in enumerate(roles)]
        text = self._chat.render(messages)
        tags = list(_TAG.finditer(text))
        if [int(tag[1]) for tag in tags] != list(range(len(roles))):
            return None
        stops, removed = [tag.end() for tag in tags], [0, *accumulate(len(tag[0]) for tag in tags)]
        places = list(chain.from_iterable(self._chat.find_responses(messages)))
        counts = [bisect_right(stops, place) for place in places]
        bounds = [(place - removed[count], count) for place, count in zip(places, counts, strict=True)]
        return _Pattern(_TAG.split(text)[::2], bounds)
