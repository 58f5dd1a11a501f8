"""Plain text: one column, whose records are paragraphs, lines, files or marked documents.

Line ends become "\\n"."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap

import numpy as np

from paceline.base.errors import InputError
from paceline.data.formats import spans
from paceline.data.formats.base import File, Query
from paceline.data.records import NOT_UTF8, Bad, Cells, Places

_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>")
_SPLIT_AT_BLANK_LINES = re.compile(rb"(\n(?:[ \t\r]*\n)+)").split


class PlainText:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        if len(query.columns) > 1 or query.source.has_responses:
            raise InputError(f"{file.path} is plain text, which has no columns; if it is not, set file_type")
        if query.source.documents == "file":
            return file
        if separator := _find_separator(file, query):
            file = replace(file, layout={"separator": separator}, counts="item")
        return spans.cut_into_ranges(file, unit_bytes)

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        match query.source.documents:
            case _ if "separator" in file.layout:
                runs = _separated(file, query, unit, start)
            case "file":
                runs = iter([(np.ones(1, np.int64), [spans.read_head(file, query, query.record_limit + 1)])])
            case "line":
                runs = spans.read_lines(file, query, unit, start)
            case _:
                runs = starmap(
                    partial(_paragraphs, file), spans.read_spans(file, query, unit, start, spans.BLANK_LINE)
                )
        return starmap(lambda places, records: Cells(places, [_decode_all(records, query)]), runs)


def _find_separator(file: File, query: Query) -> str | None:
    """The end-of-text marker between documents. One that is mentioned once, or within lines, is none."""
    source = query.source
    if source.documents != "end_of_text" and (source.documents or source.special_tokens == "text"):
        return None
    head = spans.read_head(file, query)
    if source.documents:
        return max(_SEPARATORS, key=lambda marker: head.count(marker.encode()))
    for marker in (each for each in _SEPARATORS if each.encode() in head):
        spelt = re.escape(marker.encode())
        # Templates end their turns with the shorter markers, so those must stand alone.
        between = rb"%b *\r?$|^%b" % (spelt, spelt) if "|" in marker else rb"^%b *\r?$" % spelt
        is_frequent = "|" in marker and head.count(marker.encode()) > 9
        if is_frequent or len(re.findall(between, head, re.MULTILINE)) > 1:
            return marker
    return None


def _separated(file: File, query: Query, unit: int, start: int) -> Iterator[tuple[Places, list[bytes]]]:
    separator, is_by_byte, number = file.layout["separator"].encode(), file.counts == "byte", 1
    boundary = spans.Boundary(re.escape(separator), separator)
    for place, span in spans.read_spans(file, query, unit, start if is_by_byte else 0, boundary):
        parts = span.split(separator)
        kept = [index for index, part in enumerate(parts) if part.strip()]
        if is_by_byte:
            places = (place + np.cumsum([0, *(len(part) + len(separator) for part in parts)]))[kept]
        else:  # Documents may share a line.
            places, number = number + np.arange(len(kept)), number + len(kept)
        yield places, [parts[index].strip(b" \r\n") for index in kept]


def _paragraphs(file: File, place: int, span: bytes) -> tuple[Places, list[bytes]]:
    # With blank lines around the span, the parts are: nothing, gap, paragraph, gap, ..., gap, nothing.
    parts = _SPLIT_AT_BLANK_LINES(b"".join((b"\n\n", span, b"\n\n")))
    widths = map(len, parts) if file.counts == "byte" else (part.count(b"\n") for part in parts)
    ends = np.cumsum(np.fromiter(widths, np.int64, len(parts)))
    return place - 2 + ends[1:-2:2], parts[2:-1:2]


def _decode_all(records: list[bytes], query: Query) -> list[str | Bad]:
    if max(map(len, records), default=0) <= query.record_limit:
        try:
            return [_unix(text) if "\r" in text else text for text in map(bytes.decode, records)]
        except UnicodeDecodeError:
            pass
    return [_decode(record, query) for record in records]


def _decode(record: bytes, query: Query) -> str | Bad:
    if len(record) > query.record_limit:
        return query.too_large
    try:
        return _unix(record.decode())
    except UnicodeDecodeError:
        return NOT_UTF8


def _unix(text: str) -> str:
    if "\r\r" in text:
        return re.sub(r"\r+(?=\n|\Z)", "", text)
    return text.replace("\r\n", "\n").removesuffix("\r")
