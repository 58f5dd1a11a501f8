"""CSV and TSV. Cells stay text: "NA" and "007" are what they say.

The delimiter is the one under which a row near the top names the wanted columns; rows above that header
are titles, and are passed over. A quoted newline hides where records start, so a file with quoting is
entered midway only at the cuts that `quotes.find_cuts` has proved.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.formats.base import File, Query, find_columns
from paceline.data.formats.csv_parser import BACKSLASH_ADVICE, CsvParser, Line, Row, rows_of_lines
from paceline.data.formats.header import ADVICE, HEAD_ROWS, HeaderFilter, find_header
from paceline.data.formats.quotes import find_cuts, is_well_quoted
from paceline.data.formats.spans import cut_into_ranges, read_lines
from paceline.data.records import Bad, Cells, Places

_Lines = tuple[Places, list[bytes]]
_HeaderTest = Callable[[list[str]], bool]

_DELIMITERS = (",", "\t", ";", "|", "::")
_RUN_BYTES = 1 << 16

_COUNTER_NAME = re.compile(r"id$|(?<![a-z])(idx|index|no|nr|num|number|key|row|rank|day|step|epoch|time|t)$")


class Delimited:
    def __init__(self, delimiter: str) -> None:
        self._usual = delimiter

    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        file = replace(file, counts="byte" if file.seekable else "line")
        head = list(islice(_each_line(read_lines(file, query, 0, 0)), HEAD_ROWS))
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
        layout, is_header = file.layout, _header_test(file)
        pieces = _lines_from(read_lines(file, query, unit, start), max(start, layout["header_place"]))
        for piece in pieces:
            if (cells := _regular_cells(*piece, layout, query, is_header)) is None:
                yield from _cells_row_by_row(_each_line(chain([piece], pieces)), file, query, is_header)
                return
            yield cells

    def _choose_layout(self, head: list[Line], query: Query) -> Json:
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


def _header_test(file: File) -> _HeaderTest:
    layout = file.layout
    if file.rules > 1:
        return HeaderFilter(file, layout["header_row"]).is_header
    return lambda row: layout["header"] and len(row) > 1 and row == layout["names"]


def _lines_from(pieces: Iterator[_Lines], first: int) -> Iterator[_Lines]:
    for places, lines in pieces:
        if (at := int(places.searchsorted(first))) < len(lines):
            yield places[at:], lines[at:]


def _each_line(pieces: Iterator[_Lines]) -> Iterator[Line]:
    for places, lines in pieces:
        yield from zip(places.tolist(), lines, strict=True)


def _regular_cells(
    places: Places, lines: list[bytes], layout: Json, query: Query, is_header: _HeaderTest
) -> Cells | None:
    """The quick way, where each line is one row of the right width."""
    rows = rows_of_lines(lines, layout, query)
    if rows is None or set(map(len, rows)) != {len(layout["names"])}:
        return None
    if places[0] == layout["header_place"]:
        places, rows = places[1:], rows[1:]
    if any(map(is_header, rows)) or not all(map(str.strip, map(itemgetter(0), rows))):
        kept = [at for at, row in enumerate(rows) if any(map(str.strip, row)) and not is_header(row)]
        places, rows = places[kept], [rows[at] for at in kept]
    columns: list[list[Any]] = [
        [None] * len(rows) if index is None else list(map(itemgetter(index), rows))
        for index in layout["indices"]
    ]
    return Cells(places, columns)


def _cells_row_by_row(
    lines: Iterator[Line], file: File, query: Query, is_header: _HeaderTest
) -> Iterator[Cells]:
    layout, parser = file.layout, CsvParser(lines, file.layout, query)
    run: list[Row] = []
    for place, row in parser.rows(file.path):
        if place != layout["header_place"] and (isinstance(row, Bad) or not is_header(row)):
            run.append((place, _fit(row, layout)))
        if parser.bytes_read >= _RUN_BYTES:
            yield _cells(run, layout["indices"])
            run, parser.bytes_read = [], 0
    yield _cells(run, layout["indices"])


def _guess_layout(
    head: list[Line], query: Query, delimiter: str, *, runs: bool = False
) -> tuple[_LayoutScore, Json]:
    """With `runs`, any run of spaces and tabs is one delimiter."""
    source, quoting = query.source, query.source.quoting
    if quoting is None:  # Some files are often written raw, with quotes as ordinary characters.
        may_be_raw = (delimiter == "\t" or len(delimiter) > 1) and not source.escape
        quoting = not may_be_raw or is_well_quoted(b"\n".join(line for _, line in head), delimiter)
    layout: Json = {"delimiter": delimiter, "quoting": quoting, "escape": source.escape}
    layout |= {"runs": runs, "spaced": runs}
    rows = [(at, row) for at, row in CsvParser(iter(head), layout, query).rows() if isinstance(row, list)]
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


def _check_escapes(file: File, head: list[Line], layout: Json, query: Query) -> None:
    if layout["escape"] or not layout["quoting"] or not any(b'\\"' in line for _, line in head):
        return

    def count_sound(layout: Json) -> int:
        rows = CsvParser(iter(head), layout, query).rows()
        return sum(not isinstance(_fit(row, layout), Bad) for _, row in rows)

    if count_sound(layout | {"escape": "\\"}) > count_sound(layout):
        raise InputError(f"{file.path} has rows that are malformed as they stand; {BACKSLASH_ADVICE}")


def _fit(row: list[str] | Bad, layout: Json) -> list[str] | Bad:
    """A row of another width has lost a field or split one, so none of its cells can be trusted."""
    names = layout["names"]
    if isinstance(row, Bad) or len(row) == len(names):
        return row
    if not any(row[len(names) :]) and not any(names[len(row) :]):
        return row + [""] * (len(names) - len(row))
    advice = f"quote a field that holds {layout['delimiter']!r}"
    return Bad(f"the row has {len(row)} fields, not {len(names)}; {advice}")


def _cells(rows: list[Row], indices: list[int | None]) -> Cells:
    columns: list[list[Any]] = [
        [None] * len(rows)
        if index is None
        else [row if isinstance(row, Bad) else row[index] for _, row in rows]
        for index in indices
    ]
    return Cells(np.array([place for place, _ in rows], np.int64), columns)
