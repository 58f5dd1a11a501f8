"""Lines to rows, by the csv module."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.formats.base import Query
from paceline.data.records import NOT_UTF8, Bad

Line = tuple[int, bytes]
Row = tuple[int, list[str] | Bad]

_STAND_IN = "\x1f"
"""For a delimiter of several characters, since the csv module takes only one."""
BACKSLASH_ADVICE = 'if a backslash escapes quotes here, set escape = "\\\\"'


def rows_of_lines(lines: list[bytes], layout: Json, query: Query) -> list[list[str]] | None:
    """A row for each line, all at once. None if these lines need a `CsvParser`."""
    text = b"\n".join(lines)
    has_long_line = len(text) >= query.record_limit and max(map(len, lines)) >= query.record_limit
    if has_long_line or layout.get("escape") or layout.get("runs") or len(layout["delimiter"]) > 1:
        return None
    try:
        rows = list(_reader(text.decode().split("\n"), layout, query.record_limit))
    except (UnicodeDecodeError, csv.Error):
        return None
    return rows if len(rows) == len(lines) else None


def _reader(lines: Iterable[str], layout: Json, limit: int) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), min(limit + 1, 2**31 - 1)))
    return csv.reader(
        lines,
        delimiter=_STAND_IN if len(layout["delimiter"]) > 1 else layout["delimiter"],
        escapechar=layout.get("escape"),
        quoting=csv.QUOTE_MINIMAL if layout["quoting"] else csv.QUOTE_NONE,
        skipinitialspace=layout["spaced"],
        strict=True,
    )


class CsvParser:
    """Feeds lines to the csv module. After a bad row it goes on from that row's second line."""

    def __init__(self, lines: Iterator[Line], layout: Json, query: Query) -> None:
        self.bytes_read = 0
        self._lines = lines
        self._layout = layout
        self._long = layout["delimiter"] if len(layout["delimiter"]) > 1 else None
        self._has_runs = layout.get("runs")
        self._limit = query.record_limit
        self._too_large = query.too_large
        self._again: deque[Line] = deque()
        self._taken: list[Line] = []
        self._row_bytes = 0
        self._fault: Bad | None = None
        self._ran_out = False

    def rows(self, path: str | None = None) -> Iterator[Row]:
        """Rows that are not empty. Given a `path`, lines that end inside quotes are an error."""
        reader = _reader(self, self._layout, self._limit)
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
                advice = BACKSLASH_ADVICE if b'\\"' in self._taken[0][1] else advice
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
