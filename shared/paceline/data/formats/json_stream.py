"""Streams JSON that is not in lines: arrays, values in a row, and a list within an object.

The standard library parses each value. ijson would refuse the NaN that Python and pandas write, as well as
raw control characters and long integers, and it cannot limit the size of a record.
"""

import codecs
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from paceline.base.errors import InputError
from paceline.data.formats.base import File, Query
from paceline.data.formats.spans import read_text
from paceline.data.records import NOT_UTF8, replace_surrogates

LENIENT = json.JSONDecoder(strict=False)
"""It also takes NaN, raw control characters and lone surrogates."""

_SKIP_SPACE = re.compile(r"[\s\ufeff]*").match
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]").search
_DEEPEST_LIST = 3


def replace_surrogates_in(value: Any) -> Any:
    if isinstance(value, str):
        return replace_surrogates(value)
    if isinstance(value, dict):
        return {replace_surrogates_in(key): replace_surrogates_in(item) for key, item in value.items()}
    return list(map(replace_surrogates_in, value)) if isinstance(value, list) else value


class JsonStream:
    """Parses the values of arrays, or bare values in a row, holding only a few at a time."""

    def __init__(self, file: File, query: Query) -> None:
        self._path, self._key = file.path, file.layout.get("records_key")
        self._limit = query.record_limit
        self._too_large = query.too_large
        self._pieces = read_text(file, query)
        self._decode = codecs.getincrementaldecoder("utf-8")().decode
        self._text = ""
        self._at = 0
        self._line = 1

    def read(self) -> Iterator[list[Any]]:
        """Runs of values: those that each piece of the file completed."""
        run: list[Any] = []
        text = self._text
        for value in self._values():
            if run and text is not self._text:
                yield run
                run = []
            text = self._text
            run.append(value)
        yield run

    def lists(self, way: str = "") -> Iterator[tuple[str, Iterator[Any]]]:
        """Each list within the object that starts here, under its dotted key."""
        for _ in self._entries("}"):
            key = f"{way}{self._value()}"
            if self.peek() != ":":
                raise self._error("Expecting ':'", self._at)
            self._at += 1
            if self.peek() == "[":
                yield key, (items := (self._value() for _ in self._entries("]")))
                deque(items, maxlen=0)
            elif self.peek() == "{" and key.count(".") + 1 < _DEEPEST_LIST:
                yield from self.lists(f"{key}.")
            else:
                self._value()

    def _values(self) -> Iterator[Any]:
        while opening := self.peek():
            if self._key is not None and opening == "{":
                yield from (item for key, items in self.lists() if key == self._key for item in items)
            elif opening == "[":
                yield from (self._value() for _ in self._entries("]"))
            else:
                yield self._value()

    def _entries(self, closing: str) -> Iterator[None]:
        """Stops at each entry of the array or object that starts here, for the caller to read it."""
        self._at += 1
        while self.peek() != closing:
            yield
            if self.peek() not in (",", closing):
                raise self._error(f"Expecting ',' or '{closing}'", self._at)
            self._at += self.peek() == ","
        self._at += 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while True:
            self._at = _SKIP_SPACE(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = LENIENT.raw_decode(self._text, self._at)
                # A number could go on in the next piece.
                if not isinstance(value, int | float) or len(self._text) - end > 32 or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 32
                if unfinished and len(self._text) - self._at > self._limit:
                    raise self._error(self._too_large.reason, self._at) from None
                if not unfinished or not self._read_more():
                    raise self._error(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error), self._at) from None
        start, self._at = self._at, end
        if end - start > self._limit:
            return self._too_large
        return replace_surrogates_in(value) if _SURROGATE(self._text, start, end) else value

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times."""
        more, wanted = [], max(1, min(len(self._text) - self._at, self._limit // 4))
        for piece in self._pieces:
            try:
                more.append(self._decode(piece))
            except UnicodeDecodeError:
                raise InputError(f"{self._path}: {NOT_UTF8.reason}") from None
            if (wanted := wanted - len(more[-1])) <= 0:
                break
        if not any(more):
            return False
        self._line += self._text.count("\n", 0, self._at)
        self._text, self._at = "".join((self._text[self._at :], *more)), 0
        return True

    def _error(self, problem: str, at: int) -> InputError:
        line = self._line + self._text.count("\n", 0, at)
        return InputError(f"{self._path} is cut short or is not valid JSON, at line {line}: {problem}")
