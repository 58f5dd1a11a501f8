"""libsvm and SVMlight: `label index:value index:value ...`, with an optional `qid:` and `# comment`.

Its columns are `label`, `qid`, `features` (every index with its value) and each index by itself, which is 0
on the lines that leave it out. `field0`, `field1` and so on are bags: in libffm's `field:index:value` those
of that field, and otherwise the line's first pair, its second, and so on.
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
_LINES_COUNTED = 20_000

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
            if column not in _NAMES and not column.removeprefix("field").isdecimal():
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


def count_fields(file: File, query: Query) -> int:
    """As libffm numbers them, or if the first lines all have as many pairs, that many. Otherwise 0."""
    lines = (line for _, run in read_lines(file, query, 0, 0) for line in run if _content(line))
    rows = [row for line in islice(lines, _LINES_COUNTED) if not isinstance(row := _parse(line, query), Bad)]
    if any(":" in index for row in rows for index in row["features"]):
        return 1 + max(field for row in rows for field in _by_field(row["features"]))
    counts = {len(row["features"]) for row in rows}
    return counts.pop() if len(counts) == 1 else 0


def _by_field(features: dict[str, float]) -> dict[int, dict[str, float]]:
    fields: dict[int, dict[str, float]] = {}
    for place, (name, value) in enumerate(features.items()):
        field, _, index = name.rpartition(":")
        fields.setdefault(int(field or place), {})[index] = value
    return fields


def _content(line: bytes) -> bytes:
    return line.partition(b"#")[0].strip(b" \t\r\x1a")


def _parse(line: bytes, query: Query) -> _Row:
    if len(line) > query.record_limit:
        return query.too_large
    try:
        pairs = _content(line).decode("utf-8-sig").split()
        label = pairs.pop(0) if pairs and ":" not in pairs[0] else ""
        qid = pairs.pop(0)[4:] if pairs and pairs[0].startswith("qid:") else None
        features = {index: float(value) for index, value in (pair.rsplit(":", 1) for pair in pairs)}
        fields = _by_field(features) if query.config.fields or ":" in "".join(features) else {}
    except UnicodeDecodeError:
        return NOT_UTF8
    except ValueError:
        return Bad("the line is not `label index:value index:value ...`")
    if len(features) < len(pairs):
        return Bad("the line has an index twice")
    if count := query.config.fields:
        is_libffm = ":" in "".join(features)
        if max(fields, default=0) >= count or not (is_libffm or len(fields) == count):
            return Bad(f"the line does not have data.fields = {count} fields; set that, or 0 for one bag")
    return {"label": label, "qid": qid, "features": features, "fields": fields}


def _cell(row: _Row, column: str) -> Any:
    if isinstance(row, Bad):
        return row
    if column.startswith("field"):
        return (row["fields"] or _by_field(row["features"])).get(int(column.removeprefix("field")), {})
    return row[column] if column in _NAMES else row["features"].get(column, 0.0)
