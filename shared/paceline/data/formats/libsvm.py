"""libsvm and SVMlight: `label index:value index:value ...`, with an optional `qid:` and `# comment`.

Its columns are `label`, `qid`, `features` (every index with its value) and each index by itself, which is 0
on the lines that leave it out.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from paceline.base.errors import InputError
from paceline.data.formats.base import File, Query
from paceline.data.formats.spans import cut_into_ranges, read_lines
from paceline.data.records import NOT_UTF8, Bad, Cells

_NAMES = ("label", "qid", "features")
_LINES_SCANNED = 100

_Row = dict[str, Any] | Bad


class Libsvm:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        lines = (line for _, run in read_lines(file, query, 0, 0) for line in run if _content(line))
        head = list(islice(lines, _LINES_SCANNED))
        rows = [_parse(line, query) for line in head]
        if head and not any(not isinstance(row, Bad) and row["features"] for row in rows):
            raise InputError(
                f"{file.path} is not in libsvm's form, so name its columns in label, numeric, categorical "
                f"and multi_valued. It starts with: {head[0][:300].decode(errors='replace').strip()}"
            )
        for column in map(str, query.columns):
            if column not in _NAMES and not column.isdecimal():
                raise InputError(
                    f"{file.path} has no column {column!r}. Its columns are: 'label', 'qid', 'features', "
                    "and each feature by its index. Name one of them."
                )
        return cut_into_ranges(file, unit_bytes)

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        for places, lines in read_lines(file, query, unit, start):
            kept = [index for index, line in enumerate(lines) if _content(line)]
            rows = [_parse(lines[index], query) for index in kept]
            yield Cells(places[kept], [[_cell(row, str(name)) for row in rows] for name in query.columns])


def _content(line: bytes) -> bytes:
    return line.partition(b"#")[0].strip(b" \t\r\x1a")


def _parse(line: bytes, query: Query) -> _Row:
    if len(line) > query.record_limit:
        return query.too_large
    try:
        pairs = _content(line).decode("utf-8-sig").split()
        label = pairs.pop(0) if pairs and ":" not in pairs[0] else ""
        qid = pairs.pop(0)[4:] if pairs and pairs[0].startswith("qid:") else None
        features = {index: float(value) for index, value in (pair.split(":") for pair in pairs)}
    except UnicodeDecodeError:
        return NOT_UTF8
    except ValueError:
        return Bad("the line is not `label index:value index:value ...`")
    if len(features) < len(pairs):
        return Bad("the line has an index twice")
    return {"label": label, "qid": qid, "features": features}


def _cell(row: _Row, column: str) -> Any:
    if isinstance(row, Bad):
        return row
    return row[column] if column in _NAMES else row["features"].get(column, 0.0)
