"""The `text` kind, and how its narrow rows become a batch.

A batch has four int64 arrays of [rows, max_length]. `labels` are not shifted. Whether a position gets a
label follows from where it is, never from its id, since the padding id is often the end of text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.config.data_presets import PRESETS
from paceline.data.base_kind import Encoder, Kind, Measurer
from paceline.data.formats.base import File, MissingColumn, Query
from paceline.data.listing.file_scan import scan_files
from paceline.data.records import Block, Cells
from paceline.data.rows import NumpyArray, NumpyBatch, Rows
from paceline.data.text.cells import document_records, response_records
from paceline.data.text.conversation import BESIDE_MESSAGES
from paceline.data.text.encoder import TextEncoder
from paceline.data.text.inspection import TextMeasurer, describe_rows
from paceline.data.text.pairs import format_columns, input_columns
from paceline.data.text.special_token_check import check_markers
from paceline.data.text.token_cells import BESIDE_IDS, IDS_COLUMN, NO_LABEL
from paceline.data.text.vocabulary import load_vocabulary


class TextKind(Kind):
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        # Enough for some sixty rows at least, since only a chunk's last few are poorly filled.
        self.chunk_bytes = max(1 << 20, 256 * config.max_length)
        # Under `pad` even the shortest record takes a whole row.
        most_rows = (4 << 20) // config.max_length + 1
        self.chunk_records = min(1 << 14, most_rows) if config.packing == "pad" else 1 << 14

    def query(self, source: SourceConfig) -> Query:
        if source.messages_column:
            columns, beside = [source.messages_column], [*BESIDE_MESSAGES]
        elif source.prompt_column and source.completion_column:
            columns = [source.prompt_column, source.completion_column, *format_columns(source)]
            beside = [*BESIDE_MESSAGES, *input_columns(source)]
        else:
            if (column := text_column_of(source)) == IDS_COLUMN:
                return Query(self._config, source, [column], BESIDE_IDS)
            return Query(self._config, source, [column], choose_optional=partial(_masks_beside, source))
        if parent := columns[0].rpartition(".")[0]:
            beside += [f"{parent}.{name}" for name in beside]
        named = {name.casefold() for name in columns}
        return Query(self._config, source, columns, [name for name in beside if name.casefold() not in named])

    def scan(self, query: Query, split: Split) -> Iterator[File]:
        files = scan_files(query, split, _other_column)
        for group in ([file] for file in files) if query.source.max_samples else [list(files)]:
            if query.source.special_tokens is None:
                check_markers(self, query, group)
            yield from group

    def pin(self) -> Json:
        return {"tokenizer": self._config.tokenizer, "digest": load_vocabulary(self._config.tokenizer).digest}

    def records(self, cells: Cells, query: Query, file: File) -> Block:
        if query.source.has_responses:
            return response_records(cells, query, has_template=self._has_template)
        return document_records(cells, query, file)

    @cached_property
    def _has_template(self) -> bool:
        return bool(load_vocabulary(self._config.tokenizer).chat_template)

    def encoder(self) -> Encoder:
        return TextEncoder(self._config)

    def collate(self, rows: Rows) -> NumpyBatch:
        input_ids = rows.dense["ids"].astype(np.int64)
        runs = rows.ragged["runs"]
        lengths = runs.values.astype(np.int64)
        starts = lengths.cumsum() - lengths
        attention_mask = _masks_by_padding(self._config.max_length)[lengths[runs.offsets[1:] - 1]]
        labels = input_ids.copy()
        targets = rows.dense["targets"] & attention_mask if "targets" in rows.dense else attention_mask
        np.copyto(labels, NO_LABEL, where=np.logical_not(targets))
        if self._config.packing == "concat":
            position_ids = np.tile(np.arange(self._config.max_length), (len(input_ids), 1))
        else:
            position_ids = (np.arange(input_ids.size) - starts.repeat(lengths)).reshape(input_ids.shape)
        if self._config.packing == "best_fit":
            # The last run is padding, and if it is empty it starts past the end.
            labels.put(starts[:-1], NO_LABEL)
        return {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "labels": labels,
        }

    def measurer(self) -> Measurer:
        return TextMeasurer(self._config)

    def describe(self, batch: NumpyBatch) -> str:
        return describe_rows(self._config, batch)


def text_column_of(source: SourceConfig) -> str | int:
    if source.text_column is not None:
        return source.text_column
    if source.preset:
        return PRESETS[source.preset].text_column
    return 0 if source.header is False and not source.columns else "text"


def _masks_beside(source: SourceConfig, file: File, names: Sequence[str]) -> Sequence[str]:
    """A column that is named may hold ids, and then its masks count."""
    masks = [name for name in BESIDE_IDS if name in names]
    if source.text_column is not None:
        return BESIDE_IDS if masks else ()
    if {"text", IDS_COLUMN} <= set(names) and masks and masks[-1] != "attention_mask":
        raise InputError(
            f"{file.path} has text, and also {IDS_COLUMN} with {masks[-1]}. Set text_column = "
            f'"{IDS_COLUMN}" to train on those, or "text" to train on all of the text.'
        )
    return ()


def _other_column(query: Query, missing: MissingColumn) -> tuple[Query, Json]:
    """A file with no text may hold ids. For other columns, the message names their keys."""
    names = list(missing.names)
    if query.source.has_responses or query.source.text_column is not None:
        raise missing
    if IDS_COLUMN in names:
        query = replace(query, columns=[IDS_COLUMN], optional=BESIDE_IDS, choose_optional=None)
        return query, {"token_ids": True}
    if name := next((each for each in ("messages", "conversations", "conversation") if each in names), None):
        raise InputError(f'{missing} For conversations, set messages_column = "{name}".') from None
    if {"prompt", "instruction", "question"} & set(names):
        raise InputError(f"{missing} For pairs, set prompt_column and completion_column.") from None
    raise missing


@cache
def _masks_by_padding(width: int) -> NumpyArray:
    """Row n is the mask of a row that ends in n ids of padding. The rows overlap in memory."""
    return sliding_window_view(np.array([1, 0], np.int64).repeat(width), width)
