"""Excel workbooks. A file is one unit, and a place is a row's number. A formula gives its saved value."""

import datetime
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from paceline.base.errors import InputError, PacelineError, suggest
from paceline.base.values import Json
from paceline.data.formats.base import File, Query, find_columns
from paceline.data.formats.header import ADVICE, HEAD_ROWS, HeaderFilter, find_header
from paceline.data.formats.spans import open_seekable
from paceline.data.records import Bad, Cells

_RUN_ROWS = 256
_UNSAVED = Bad("a formula has no saved value; open the workbook in a spreadsheet program, and save it")


class Workbook:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        with _open(file, query) as book:
            sheets = [sheet.title for sheet in book.worksheets]
            if (named := query.source.sheet) and named not in sheets:
                raise InputError(f"{file.path} has no sheet {named!r}. {suggest(named, sheets)}")
            found = (_layout(book[sheet], file, query) for sheet in ([named] if named else sheets))
            layouts = [layout for layout in found if layout]
        fitting = [each for each in layouts if query.fits(each["names"])]
        if len(fitting) > 1:
            listed = ", ".join(repr(each["sheet"]) for each in fitting)
            raise InputError(f"several sheets of {file.path} have those columns: {listed}. Set `sheet`.")
        if not layouts:
            return replace(file, units=0)
        layout = (fitting or layouts)[0]
        return replace(file, layout=layout | {"indices": find_columns(file, query, layout["names"], ADVICE)})

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        layout, is_header = file.layout, HeaderFilter(file, file.layout["header_row"]).is_header
        with _open(file, query) as book:
            rows = (
                (place, row)
                for place, row in _rows(book[layout["sheet"]], file, query)
                if place >= max(start, layout["header_place"] + 1) and not is_header(_spelt(row))
            )
            while run := list(islice(rows, _RUN_ROWS)):
                columns = [
                    [None if index is None else row[index] if index < len(row) else "" for _, row in run]
                    for index in layout["indices"]
                ]
                yield Cells(np.array([place for place, _ in run], np.int64), columns)


def _layout(sheet: Any, file: File, query: Query) -> Json | None:
    if not (rows := [(at, _spelt(row)) for at, row in islice(_rows(sheet, file, query), HEAD_ROWS)]):
        return None
    place, header = find_header(rows, query)
    names = query.source.columns or header or list(map(str, range(max(len(row) for _, row in rows))))
    return {"sheet": sheet.title, "header_place": place, "header_row": header, "names": names}


def _rows(sheet: Any, file: File, query: Query) -> Iterator[tuple[int, list[Any]]]:
    """openpyxl gives either formulas or their values, so at the first formula it opens the file again."""

    def numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
        sheet.reset_dimensions()  # Some programs state too few.
        return enumerate(sheet.iter_rows(), 1)

    def saved_rows() -> Iterator[tuple[int, Any]]:
        with _open(file, query, data_only=True) as book:
            yield from numbered(book[sheet.title])

    saved = saved_rows()
    for place, cells in numbered(sheet):
        if any(cell.data_type == "f" for cell in cells):
            values = next(row for at, row in saved if at == place)
            # A formula that gave the empty text has no value either, but it has the type "str".
            pairs = zip(cells, values, strict=True)
            cells = [cell if each.value is None and each.data_type != "str" else each for cell, each in pairs]
        if any(_spelt(row := list(map(_value, cells)))):
            yield place, row


def _value(cell: Any) -> str | int | float | Bad:
    """What the cell would be in a CSV file, except that a number stays one, and an error is empty."""
    from openpyxl.utils.escape import unescape

    if cell.data_type == "f":
        return _UNSAVED
    if (value := cell.value) is None or cell.data_type == "e":
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return value if type(value) in (int, float) else str(unescape(str(value))).replace("\r\n", "\n")


def _spelt(row: list[Any]) -> list[str]:
    return list(map(str, row))


@contextmanager
def _open(file: File, query: Query, *, data_only: bool = False) -> Iterator[Any]:
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"reading {file.path} takes openpyxl; install paceline[xlsx]") from None
    try:
        with (
            open_seekable(file, query) as stream,
            closing(openpyxl.load_workbook(stream, read_only=True, data_only=data_only)) as book,
        ):
            yield book
    except PacelineError:
        raise
    except Exception as error:  # The zip, XML and workbook layers each have errors of their own.
        raise InputError(f"{file.path} is damaged, locked or no workbook: {error}") from None
