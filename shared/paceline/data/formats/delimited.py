"""CSV and TSV. Cells stay text: "NA" and "007" are what they say.

The delimiter is the one under which a row near the top names the wanted columns; rows above that header
are titles, and are passed over. A quoted newline hides where records start, so a file with quoting is
entered midway only at the cuts that `quotes.find_cuts` has proved.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.formats.base import File, Query, find_columns
from paceline.data.formats.header import ADVICE, HEAD_ROWS, HeaderFilter, find_header
from paceline.data.formats.quotes import find_cuts, is_well_quoted
from paceline.data.formats.spans import cut_into_ranges, read_lines
from paceline.data.records import NOT_UTF8, Bad, Cells

_Line = tuple[int, bytes]
_Row = tuple[int, list[str] | Bad]

_DELIMITERS = (",", "\t", ";", "|", "::")
_RUN_BYTES = 1 << 16

_COUNTER_NAME = re.compile(r"id$|(?<![a-z])(idx|index|no|nr|num|number|key|row|rank|day|step|epoch|time|t)$")
_STAND_IN = "\x1f"
"""For a delimiter of several characters, since the csv module takes only one."""
_BACKSLASH_ADVICE = 'if a backslash escapes quotes here, set escape = "\\\\"'


class Delimited:
    def __init__(self, delimiter: str) -> None:
        self._usual = delimiter

    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        file = replace(file, counts="byte" if file.seekable else "line")
        head = list(islice(_lines(file, query, 0, 0), HEAD_ROWS))
        if not any(line.strip() for _, line in head):
            return replace(file, units=0)
        layout = self._choose_layout(head, query)
        _check_escapes(file, head, layout, query)
        if layout.pop("may_be_shifted", False):
            raise InputError(
                f"the rows of {file.path} have one more field than its header, which may lack the first "
                "name, as R writes it, or the last. Name them all in `columns`, and set header = true."
            )
        layout["indices"] = find_columns(file, query, layout["names"], ADVICE if layout["header"] else "")
        file = replace(file, layout=layout)
        if layout["escape"]:  # An escaped quote or newline hides where records start.
            return file
        if not layout["quoting"]:
            return cut_into_ranges(file, unit_bytes)
        if cuts := find_cuts(file, query, unit_bytes):
            return replace(file, units=len(cuts) - 1, layout={**file.layout, "cuts": cuts})
        return file

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        layout = file.layout
        first = max(start, layout["header_place"])
        lines = (line for line in _lines(file, query, unit, start) if line[0] >= first)
        parser, is_header = _CsvParser(lines, layout, query), _header_test(file)
        run: list[_Row] = []
        for place, row in parser.rows(file.path):
            if place != layout["header_place"] and (isinstance(row, Bad) or not is_header(row)):
                run.append((place, _fit(row, layout)))
            if parser.bytes_read >= _RUN_BYTES:
                yield _cells(run, layout["indices"])
                run, parser.bytes_read = [], 0
        yield _cells(run, layout["indices"])

    def _choose_layout(self, head: list[_Line], query: Query) -> Json:
        """Of equally good guesses `max` keeps the first, which has the usual delimiter."""
        named = query.source.delimiter
        delimiters = [named] if named else dict.fromkeys((self._usual, *_DELIMITERS))
        guesses = [_guess_layout(head, query, delimiter) for delimiter in delimiters]
        if named == " " or not (named or any(fit.has_columns for fit, _ in guesses)):
            aligned = _guess_layout(head, query, " ", runs=True)
            if named or aligned[0].share_regular == 1:  # Any prose has spaces.
                guesses.insert(0 if named else len(guesses), aligned)
        return max(guesses, key=lambda guess: guess[0] if named == " " else guess[0][:2])[1]


class _LayoutScore(NamedTuple):
    has_columns: bool
    is_regular: bool
    share_regular: float
    """Of the first rows, those that have as many fields as there are columns."""


def _header_test(file: File) -> Callable[[list[str]], bool]:
    layout = file.layout
    if file.rules > 1:
        return HeaderFilter(file, layout["header_row"]).is_header
    return lambda row: layout["header"] and len(row) > 1 and row == layout["names"]


def _lines(file: File, query: Query, unit: int, start: int) -> Iterator[_Line]:
    for places, lines in read_lines(file, query, unit, start):
        yield from zip(places.tolist(), lines, strict=True)


def _guess_layout(
    head: list[_Line], query: Query, delimiter: str, *, runs: bool = False
) -> tuple[_LayoutScore, Json]:
    """With `runs`, any run of spaces and tabs is one delimiter."""
    source, quoting = query.source, query.source.quoting
    if quoting is None:  # Some files are often written raw, with quotes as ordinary characters.
        may_be_raw = (delimiter == "\t" or len(delimiter) > 1) and not source.escape
        quoting = not may_be_raw or is_well_quoted(b"\n".join(line for _, line in head), delimiter)
    layout: Json = {"delimiter": delimiter, "quoting": quoting, "escape": source.escape}
    layout |= {"runs": runs, "spaced": runs}
    rows = [(at, row) for at, row in _CsvParser(iter(head), layout, query).rows() if isinstance(row, list)]
    place, header = find_header(rows, query)
    body = [row for row_place, row in rows if row_place > place]
    layout["spaced"] |= len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    names = source.columns or header or list(map(str, range(_usual_width(body))))
    if header and not source.columns and _has_unnamed_column(header, body, delimiter, dict(head)[place]):
        names = ["", *header]
        layout["may_be_shifted"] = not _has_row_numbers(header, body, dict(head)[rows[-1][0]])
    widths = [len(names)] * bool(header) + list(map(len, body))
    share = widths.count(len(names)) / max(len(widths), 1)
    fit = _LayoutScore(query.fits(names), share > 0.5 and len(names) > 1, share)
    layout |= {"names": names, "header": bool(header), "header_place": place, "header_row": header}
    return fit, layout | {"regular": fit.is_regular}


def _usual_width(rows: list[list[str]]) -> int:
    """A note above the rows has fewer fields than they."""
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], widths[1] and width), default=0)


def _has_unnamed_column(header: list[str], body: list[list[str]], delimiter: str, line: bytes) -> bool:
    """Under a header with commas and no quotes, a comma within the text is likelier."""
    wider = [row for row in body if len(row) == len(header) + 1]
    is_like_r = delimiter in ("\t", " ") or line.startswith(b'"')
    return is_like_r and len(wider) > 0.9 * len(body) and any(row[-1] for row in wider)


def _has_row_numbers(header: list[str], body: list[list[str]], line: bytes) -> bool:
    """R's usual row names: numbers that are quoted, or that count from 1, and that no column is named for."""
    firsts = [row[0] for row in body]
    are_quoted = line.startswith(b'"') and all(map(str.isdecimal, firsts)) and len(set(firsts)) == len(body)
    do_count = len(body) > 1 and firsts == list(map(str, range(1, len(body) + 1)))
    return (are_quoted or do_count) and not _COUNTER_NAME.search(header[0].lower())


def _check_escapes(file: File, head: list[_Line], layout: Json, query: Query) -> None:
    if layout["escape"] or not layout["quoting"] or not any(b'\\"' in line for _, line in head):
        return

    def count_sound(layout: Json) -> int:
        rows = _CsvParser(iter(head), layout, query).rows()
        return sum(not isinstance(_fit(row, layout), Bad) for _, row in rows)

    if count_sound(layout | {"escape": "\\"}) > count_sound(layout):
        raise InputError(f"{file.path} has rows that are malformed as they stand; {_BACKSLASH_ADVICE}")


def _fit(row: list[str] | Bad, layout: Json) -> list[str] | Bad:
    """A row of another width has lost a field or split one, so none of its cells can be trusted."""
    names = layout["names"]
    if isinstance(row, Bad) or len(row) == len(names):
        return row
    if not any(row[len(names) :]) and not any(names[len(row) :]):
        return row + [""] * (len(names) - len(row))
    advice = f"quote a field that holds {layout['delimiter']!r}"
    return Bad(f"the row has {len(row)} fields, not {len(names)}; {advice}")


def _cells(rows: list[_Row], indices: list[int | None]) -> Cells:
    columns: list[list[Any]] = [
        [None] * len(rows)
        if index is None
        else [row if isinstance(row, Bad) else row[index] for _, row in rows]
        for index in indices
    ]
    return Cells(np.array([place for place, _ in rows], np.int64), columns)


class _CsvParser:
    """Feeds lines to the csv module. After a bad row it goes on from that row's second line."""

    def __init__(self, lines: Iterator[_Line], layout: Json, query: Query) -> None:
        self.bytes_read = 0
        self._lines = lines
        self._layout = layout
        self._long = layout["delimiter"] if len(layout["delimiter"]) > 1 else None
        self._has_runs = layout.get("runs")
        self._limit = query.record_limit
        self._too_large = query.too_large
        self._again: deque[_Line] = deque()
        self._taken: list[_Line] = []
        self._row_bytes = 0
        self._fault: Bad | None = None
        self._ran_out = False

    def rows(self, path: str | None = None) -> Iterator[_Row]:
        """Rows that are not empty. Given a `path`, lines that end inside quotes are an error."""
        csv.field_size_limit(max(csv.field_size_limit(), min(self._limit + 1, 2**31 - 1)))
        reader = csv.reader(
            self,
            delimiter=_STAND_IN if self._long else self._layout["delimiter"],
            escapechar=self._layout.get("escape"),
            quoting=csv.QUOTE_MINIMAL if self._layout["quoting"] else csv.QUOTE_NONE,
            skipinitialspace=self._layout["spaced"],
            strict=True,
        )
        while True:
            self._taken, self._row_bytes, self._fault = [], 0, None
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if self._ran_out and not self._again:
                    if path is None:
                        return
                    start = self._taken[0][1][:60].decode(errors="replace")
                    raise InputError(f"{path} is cut short, or a quote never closes in {start!r}") from None
                self._again.extendleft(reversed(self._taken[1:]))
                advice = "if quotes are ordinary characters here, set quoting = false"
                advice = _BACKSLASH_ADVICE if b'\\"' in self._taken[0][1] else advice
                yield self._taken[0][0], self._fault or Bad(f"the row is malformed ({error}); {advice}")
                continue
            if self._long:
                row = [cell.replace(_STAND_IN, self._long) for cell in row]
            if self._fault or any(map(str.strip, row)):
                yield self._taken[0][0], self._fault or row

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines, None)
        if line is None:
            self._ran_out = True
            raise StopIteration
        self._taken.append(line)
        text = line[1].rstrip(b"\r") + b"\n"
        if self._long:
            text = text.replace(self._long.encode(), _STAND_IN.encode())
        elif self._has_runs:
            text = text.strip().replace(b"\t", b" ") + b"\n"
        self.bytes_read += len(text)
        self._row_bytes += len(text)
        if self._row_bytes > self._limit:
            self._fault = self._too_large
            raise csv.Error
        try:
            return text.decode()
        except UnicodeDecodeError:
            self._fault = NOT_UTF8
            return text.decode("latin-1")  # Only its quotes matter, for where the row ends.
