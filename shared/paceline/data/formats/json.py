"""JSON Lines, JSON arrays and objects that follow each other, told apart by content and not by name.

A bad line of JSON Lines is one bad record. In the other forms nothing marks where the next record
starts, so a syntax error there stops the job.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, starmap
from typing import Any

import numpy as np
import orjson

from paceline.base.errors import InputError
from paceline.data.formats.base import File, Query, find_columns
from paceline.data.formats.json_stream import LENIENT, JsonStream, replace_surrogates_in
from paceline.data.formats.spans import cut_into_ranges, read_head, read_lines
from paceline.data.records import NOT_UTF8, Bad, Cells, Places

_Runs = Iterator[tuple[Places, list[Any]]]

_RECORDS_SCANNED = 1000
_Key = str | list[str | int]
"""A key, or the way to a value within one."""


class JsonFormat:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        named = query.source.records_key
        if key := _find_records_key(file, query) if named is None else named:
            file = replace(file, counts="item", layout={"records_key": key})
        elif _holds_lines(file, query):
            file = replace(file, layout={"lines": True})
        else:
            file = replace(file, counts="item")
        file = replace(file, layout={**file.layout, "keys": _find_keys(file, query)})
        return cut_into_ranges(file, unit_bytes) if file.layout.get("lines") else file

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        keys, required = file.layout["keys"], len(query.columns) - len(file.layout.get("partitions", ()))

        def cells(places: Places, values: list[Any]) -> Cells:
            if keys is None:
                return Cells(places, [values])
            columns = [_column(values, key) for key in keys[:required]]
            return Cells(places, columns + _optional_columns(values, keys[required:]))

        return starmap(cells, _read_values(file, query, unit, start))


def _read_values(file: File, query: Query, unit: int, start: int) -> _Runs:
    if file.layout.get("lines"):
        return starmap(partial(_parse_lines, query=query), read_lines(file, query, unit, start))
    return _item_values(file, query)


def _holds_lines(file: File, query: Query) -> bool:
    """Lines, unless the file opens an array or an object that goes on in the next line."""
    head = read_head(file, query, 1 << 15).lstrip()
    first, _, rest = head.partition(b"\n")
    if head.startswith(b"["):
        left_open = re.match(rb"\[\s*(\{|$)", first) and isinstance(_parse_line(first, query), Bad)
        return not left_open and rest.lstrip().startswith(b"{")
    if not head.startswith(b"{") or isinstance(_parse_line(first, query), dict):
        return True
    return not re.match(rb'\s*"', rest)


def _find_records_key(file: File, query: Query) -> str | None:
    """If the file is one object that holds a list of records with the wanted keys."""
    head = read_head(file, query).lstrip()
    if not head.startswith(b"{") or b"[" not in head or re.search(rb"\}\s*\n\{", head):
        return None

    def is_wanted(value: Any) -> bool:
        return query.fits(list(_keys_in(value, query)))

    items = JsonStream(file, query)
    try:
        items.peek()
        keys = [key for key, values in items.lists() if any(map(is_wanted, islice(values, 9)))]
        if items.peek() or not keys:
            return None
    except InputError:
        return None  # Reading it as it stands says what is wrong.
    is_record = False
    with suppress(InputError):  # It is too large to be one.
        is_record = is_wanted(next(JsonStream(file, query).read())[0])
    if len(keys) + is_record > 1:
        what = "is a record, and holds a list of them" if is_record else "has several lists of records"
        raise InputError(
            f'{file.path} {what}: {", ".join(keys)}. Name one in `records_key`, or "" for the object itself.'
        )
    return keys[0]


def _keys_in(value: Any, query: Query) -> dict[str, _Key]:
    """By name. A key that has a dot in it wins over the way that is spelt alike."""
    if not isinstance(value, dict):
        return {}
    keys: dict[str, _Key] = {key: key for key in value}
    for wanted in query.columns:
        if isinstance(wanted, str) and "." in wanted and wanted not in value:
            keys |= {wanted: _key(wanted)} if _cell(value, _key(wanted)) is not None else {}
    return keys


def _key(name: str) -> _Key:
    return [int(part) if part.isdecimal() else part for part in name.split(".")] if "." in name else name


def _find_keys(file: File, query: Query) -> list[_Key] | None:
    """The wanted keys as this file spells them, or None if its records are bare strings."""
    keys: dict[str, _Key] = {}
    types: set[type] = set()
    left = _RECORDS_SCANNED
    for _, run in _read_values(file, query, 0, 0):
        for value in run[:left]:
            types.add(type(value))
            keys |= _keys_in(value, query)
        if (left := left - len(run)) <= 0 or (keys and query.fits(list(keys))):
            break
    if not types and query.source.records_key:
        raise InputError(f"{file.path} has no list of records under {query.source.records_key!r}")
    names = [*map(str, query.columns), *map(_key, query.optional_among(file, list(keys)))]
    if dict not in types:
        return None if types == {str} and len(query.columns) == 1 else list(names)
    found, spelt = find_columns(file, query, list(keys)), list(keys.values())
    # A later record may have an optional key that the first ones lack.
    return [name if index is None else spelt[index] for name, index in zip(names, found, strict=True)]


def _column(values: list[Any], key: _Key) -> list[Any]:
    try:
        return [value[key] for value in values]
    except (KeyError, TypeError):
        return [_cell(value, key) for value in values]


def _optional_columns(values: list[Any], keys: list[_Key]) -> list[list[Any]]:
    """Each record may spell these in its own letter case."""
    if not keys:
        return []
    records = [value if isinstance(value, dict) else {} for value in values]
    folded = [{name.casefold(): cell for name, cell in each.items() if cell is not None} for each in records]
    return [
        [each.get(key.casefold()) for each in folded] if isinstance(key, str) else _column(values, key)
        for key in keys
    ]


def _cell(value: Any, key: _Key) -> Any:
    """A key that is missing reads as null."""
    if not isinstance(value, dict):
        return value if isinstance(value, Bad) else Bad("the record is not a JSON object")
    if isinstance(key, str):
        return value.get(key)
    for part in key:
        if isinstance(value, list) and isinstance(part, int):
            value = value[part] if part < len(value) else None
        else:
            value = value.get(str(part)) if isinstance(value, dict) else None
    return value


def _parse_lines(places: Places, lines: list[bytes], query: Query) -> tuple[Places, list[Any]]:
    if max(map(len, lines)) <= query.record_limit:
        with suppress(orjson.JSONDecodeError):
            return places, list(map(orjson.loads, lines))
    kept = [index for index, line in enumerate(lines) if line.strip(b" \t\r\x1a")]
    return places[kept], [_parse_line(lines[index], query) for index in kept]


def _parse_line(line: bytes, query: Query) -> Any:
    if len(line) > query.record_limit:
        return query.too_large
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:
        return replace_surrogates_in(LENIENT.decode(line.decode("utf-8-sig")))
    except UnicodeDecodeError:
        return NOT_UTF8
    except (ValueError, RecursionError) as error:
        return Bad(f"the line is not valid JSON ({getattr(error, 'msg', error)})")


def _item_values(file: File, query: Query) -> _Runs:
    items, first = JsonStream(file, query).read(), 1
    while run := next(items, None):
        yield first + np.arange(len(run)), run
        first += len(run)
