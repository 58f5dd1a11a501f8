"""Finds the row that names a table's columns, and knows it when it comes again."""

from paceline.base.errors import InputError
from paceline.data.formats.base import File, Query

HEAD_ROWS = 200
ADVICE = ", or if the file has no header, set header = false and give the column's number"

_HEADER_WITHIN = 20


def find_header(rows: list[tuple[int, list[str]]], query: Query) -> tuple[int, list[str]]:
    """Its place and its cells, or -1 and none. The rows above it are titles."""
    source = query.source
    if source.columns:  # Those name the columns, and a row that says the same is no record.
        for place, row in rows[:_HEADER_WITHIN]:
            if _plain(row) == _plain(source.columns):
                return place, row
    is_named = not source.columns and any(isinstance(column, str) for column in query.columns)
    if not rows or not (is_named if source.header is None else source.header):
        return -1, []
    for place, row in rows[:_HEADER_WITHIN]:
        if query.fits(row):
            return place, row
    return rows[0]


class HeaderFilter:
    """Tells the rows that repeat a header, as where files have been joined end to end."""

    def __init__(self, file: File, header: list[str]) -> None:
        self._path, self._names = file.path, _plain(header)
        forms = (str, str.lower, str.upper, str.title, " {}".format, "\ufeff{}".format)
        self._last_cells = {form(cell) for name in header for cell in (name, name.strip()) for form in forms}

    def is_header(self, row: list[str]) -> bool:
        if row[-1] not in self._last_cells or sorted(names := _plain(row)) != sorted(self._names):
            return False
        if names != self._names:
            raise InputError(
                f"{self._path} has a second header, with its columns in another order: {row!r:.200}. "
                "Make each part a file of its own."
            )
        return True


def _plain(row: list[str]) -> list[str]:
    return [cell.strip('\ufeff" \t').casefold() for cell in row]
