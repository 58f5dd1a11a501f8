"""Columns of Arrow batches, which Parquet gives too, as cells."""

from collections.abc import Iterator
from typing import Any

from paceline.data.formats.base import File, Query, find_columns

Field = str | list[str] | None
"""A column's name, the way to a field within one, or None for an optional column that is not there."""


def find_fields(file: File, query: Query, schema: Any) -> list[Field]:
    is_nested = any("." in str(wanted) for wanted in query.columns)
    fields: list[Field] = [*schema.names, *(_nested(schema, []) if is_nested else ())]
    names = [each if isinstance(each, str) else ".".join(each or ()) for each in fields]
    return [None if index is None else fields[index] for index in find_columns(file, query, names)]


def columns_holding(fields: list[Field]) -> list[str]:
    return list(dict.fromkeys(each if isinstance(each, str) else each[0] for each in fields if each))


def cells_of(batch: Any, field: Field) -> list[Any]:
    """Strings that are not UTF-8 come out as bytes, for the kind to judge one by one."""
    import pyarrow

    if field is None:
        return [None] * len(batch)
    if isinstance(field, str):
        column = batch.column(field)
    else:
        from pyarrow.compute import struct_field

        column = struct_field(batch.column(field[0]), field[1:])
    try:
        cells: list[Any] = column.to_pylist()
    except UnicodeDecodeError:
        cells = column.cast(pyarrow.large_binary()).to_pylist()
    return list(map(_without_nulls, cells)) if "struct<" in str(column.type) else cells


def _nested(fields: Any, way: list[str]) -> Iterator[list[str]]:
    import pyarrow

    for field in fields:
        if way:
            yield [*way, field.name]
        if pyarrow.types.is_struct(field.type):
            yield from _nested(field.type, [*way, field.name])


def _without_nulls(value: Any) -> Any:
    """Every row of a column of structs has all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
