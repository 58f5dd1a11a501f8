"""Makes and reads cursors."""

from typing import cast

from paceline.base.errors import InputError
from paceline.data.record_counts import RecordCounts
from paceline.wire.cursor import Counts, Cursor, LaneState

VERSION = 1


def make_cursor(
    epoch: int, lanes: list[LaneState | None], lane: int, row: int, counts: RecordCounts
) -> Cursor:
    return {
        "version": VERSION,
        "epoch": epoch,
        "lanes": lanes,
        "lane": lane,
        "row": row,
        "tally": cast(Counts, counts.to_json()),
    }


def start_of_epoch(epoch: int, lanes: int, counts: RecordCounts | None = None) -> Cursor:
    return make_cursor(epoch, [{} for _ in range(lanes)], 0, 0, counts or RecordCounts())


def ends_epoch(cursor: Cursor) -> bool:
    return all(state is None for state in cursor["lanes"])


def counts_at(cursor: Cursor) -> RecordCounts:
    return RecordCounts(**cursor["tally"])


def check_version(what: str, found: object, known: int) -> None:
    if found != known:
        raise InputError(f"{what} has version {found}, not {known}; use the Paceline that wrote it")


def check_cursor(cursor: Cursor, lanes: int) -> None:
    check_version("the saved position", cursor.get("version"), VERSION)
    if len(cursor["lanes"]) != lanes:
        raise InputError("the saved position belongs to other data; start a new run")
