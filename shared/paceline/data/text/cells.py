"""Makes text records of cells. A record is one of these:

a string                        a document
{"marked": text}                a document whose special tokens are ids
{"ids": ..., "targets": ...}    see `token_cells`
{"prompt": ..., "completion": ...}
{"messages": ..., ...}          see `conversation`

Either of the last two has "special_tokens" too, if those that it spells out are ids.
"""

from typing import Any

import numpy as np
import orjson

from paceline.base.values import Json
from paceline.data.formats.base import File, Query
from paceline.data.records import NOT_UTF8, Bad, Block, Cells, is_null
from paceline.data.text.conversation import BadConversation, conversation_record, message_list
from paceline.data.text.pairs import pair_record
from paceline.data.text.preferences import preference_records
from paceline.data.text.token_cells import IDS_COLUMN, holds_ids, token_record

_COLUMNS_OF_IDS = ("tokens", "token_ids", "ids")


def response_records(cells: Cells, query: Query, *, has_template: bool) -> Block:
    rows = (cells_by_name(row, query) for row in zip(*cells.columns, strict=True))
    records = [response_record(row, query, has_template) for row in rows]
    sizes = np.array([1 if type(r) is Bad else sum(map(len, r.values())) for r in records], np.int64)
    return within_limit(Block(cells.places, records, sizes), query)


def document_records(cells: Cells, query: Query, file: File) -> Block:
    if file.format == "ids" or file.layout.get("token_ids") or query.columns[0] == IDS_COLUMN:
        return _token_records(cells, query)
    records = cells.columns[0]
    least = 1 if query.source.min_length is None else query.source.min_length
    may_spell_ids = file.rules > 1 and (len(cells.columns) > 1 or query.columns[0] in _COLUMNS_OF_IDS)
    if set(map(type, records)) == {str} and not (may_spell_ids and any(map(holds_ids, records))):
        sizes = np.fromiter(map(len, map(str.strip, records)), np.int64, len(records))
        keep = sizes >= least
    else:
        rows = zip(*cells.columns, strict=True)
        records = [_document(row, query.columns[0], file, may_spell_ids) for row in rows]
        sizes = np.array(list(map(_size, records)), np.int64)
        keep = (sizes >= least) | (sizes < 0)
    if query.source.special_tokens == "ids":
        records = [{"marked": each} if isinstance(each, str) else each for each in records]
    return within_limit(Block(cells.places, records, sizes + 2).where(keep), query)


def texts_of(record: Any) -> list[str]:
    """All that a record says in words."""
    match record:
        case str(text) | {"marked": text}:
            return [text]
        case {"texts": texts}:
            return list(texts)
        case {"responses": responses}:
            return [text for each in responses for text in texts_of(each)]
        case {"prompt": prompt, "completion": completion}:
            return [prompt, completion]
        case {"messages": messages}:
            return [each["content"] for each in orjson.loads(messages) if "content" in each]
    return []


def _token_records(cells: Cells, query: Query) -> Block:
    rows = zip(*cells.columns, strict=True)
    records = [row[0] if isinstance(row[0], Bad) else token_record(*row) for row in rows]
    sizes = np.array(list(map(_size, records)), np.int64)
    return within_limit(Block(cells.places, records, sizes + 2).where(sizes != 0), query)


def _size(record: Any) -> int:
    if isinstance(record, Bad):
        return -1
    return len(record.strip() if isinstance(record, str) else record["ids"])


def within_limit(block: Block, query: Query) -> Block:
    for index in np.flatnonzero(block.sizes > query.record_limit + 2):
        block.records[index], block.sizes[index] = query.too_large, 1
    return block


def _document(row: tuple[Any, ...], column: str | int, file: File, may_spell_ids: bool) -> Any:
    if (may_spell_ids or (file.rules > 1 and isinstance(row[0], list))) and holds_ids(row[0]):
        return token_record(*row)
    match cell := _decoded(row[0]):
        case str() | Bad() as text:
            return text
        case None:
            return Bad(f"{column!r} is missing or null")
        case [{"role": _} | {"from": _}, *_]:
            return Bad(f"{column!r} holds messages, not text; name it in messages_column")
        case int() | float() if file.format == "xlsx":  # A spreadsheet makes a number of what looks like one.
            return str(cell)
    return Bad(f"{column!r} holds {type(cell).__name__}, not text")


def _decoded(cell: Any) -> Any:
    try:
        return cell.decode() if isinstance(cell, bytes) else cell
    except UnicodeDecodeError:
        return NOT_UTF8


def cells_by_name(cells: tuple[Any, ...], query: Query) -> Json:
    """An optional column goes by its own name, however it is nested."""
    values = [None if is_null(cell) else _decoded(cell) for cell in cells]
    optional = zip(query.optional, values[len(query.columns) :], strict=True)
    row = {name.rpartition(".")[2]: value for name, value in optional if value is not None}
    return row | dict(zip(map(str, query.columns), values, strict=False))


def response_record(row: Json, query: Query, has_template: bool) -> Any:
    source = query.source
    if bad := next((cell for cell in row.values() if isinstance(cell, Bad)), None):
        return bad
    try:
        if source.chosen_column:
            special = {"special_tokens": "ids"} if source.special_tokens == "ids" else {}
            return [each | special for each in preference_records(row, source, has_template=has_template)]
        if column := source.messages_column:
            record = conversation_record(message_list(row.pop(column), column), row)
        else:
            record = pair_record(row, source, has_template=has_template)
    except BadConversation as error:
        return Bad(str(error))
    return record | {"special_tokens": "ids"} if source.special_tokens == "ids" else record
