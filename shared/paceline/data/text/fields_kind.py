"""Text whose records are each one row: with a label, a second text, two answers, or further columns.

A record has `extra`, perhaps a `label`, and either `texts` or `responses`, which are records of `cells`.
A batch has `input_ids`, `attention_mask` and `labels`, as wide as its longest row. With two answers they
have the shape [rows, 2, width], the chosen one first. With a `label`, `labels` has one class for each row.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.data.base_kind import Encoder, Measurer
from paceline.data.extra_columns import PADDING_ID, ExtraColumns, text_cell
from paceline.data.formats.base import File, Query
from paceline.data.listing.file_scan import scan_files
from paceline.data.records import Bad, Block, Cells
from paceline.data.rows import NumpyBatch, Ragged, Rows
from paceline.data.text.cells import cells_by_name, response_record, texts_of, within_limit
from paceline.data.text.conversation import BESIDE_MESSAGES
from paceline.data.text.fields_encoder import FieldsEncoder
from paceline.data.text.inspection import FieldsMeasurer, describe_fields
from paceline.data.text.kind import TextKind, text_column_of
from paceline.data.text.labels import label_number, text_classes
from paceline.data.text.pairs import format_columns, input_columns
from paceline.data.text.preferences import QUESTION_COLUMNS
from paceline.data.text.special_token_check import check_markers
from paceline.data.text.token_cells import NO_LABEL


class TextFieldsKind(TextKind):
    def __init__(self, config: DataConfig) -> None:
        super().__init__(config)
        self._extra = ExtraColumns(config)

    def query(self, source: SourceConfig) -> Query:
        if source.chosen_column and source.rejected_column:
            prompt = [source.prompt_column] if source.prompt_column else []
            columns = [source.chosen_column, source.rejected_column, *prompt, *format_columns(source)]
            beside = [
                *BESIDE_MESSAGES,
                *input_columns(source),
                *([] if prompt else ["prompt", *QUESTION_COLUMNS]),
            ]
            query = Query(self._config, source, columns, [name for name in beside if name not in columns])
        elif source.has_responses:
            query = super().query(source)
        else:
            query = Query(self._config, source, _text_columns(source))
        label = [] if self._config.label is None else [self._config.label]
        return replace(query, columns=list(dict.fromkeys([*query.columns, *label, *self._extra.names])))

    def scan(self, query: Query, split: Split) -> Iterator[File]:
        files = list(scan_files(query, split))
        if self._config.label is not None:
            classes = text_classes(self._config)
            files = [replace(file, layout=file.layout | {"classes": classes}) for file in files]
        if query.source.special_tokens is None:
            check_markers(self, query, files)
        return iter(files)

    def records(self, cells: Cells, query: Query, file: File) -> Block:
        classes = {name: number for number, name in enumerate(file.layout.get("classes", ()))}
        record = partial(self._record, query, classes)
        records = [record(cells_by_name(row, query)) for row in zip(*cells.columns, strict=True)]
        sizes = np.array(
            [-1 if isinstance(each, Bad) else len("".join(texts_of(each)).strip()) for each in records],
            np.int64,
        )
        least = (
            0
            if query.source.has_responses
            else 1
            if query.source.min_length is None
            else query.source.min_length
        )
        return within_limit(
            Block(cells.places, records, sizes + 2).where((sizes >= least) | (sizes < 0)), query
        )

    def encoder(self) -> Encoder:
        return FieldsEncoder(self._config)

    def collate(self, rows: Rows) -> NumpyBatch:
        sides = [name for name in ("", "rejected ") if f"{name}ids" in rows.ragged]

        def padded(name: str, filler: Any) -> list[Any]:
            both = Ragged.join([rows.ragged[side + name] for side in sides]).padded(filler)
            return [np.stack(np.split(each, 2), axis=1) if len(sides) == 2 else each for each in both]

        ids, mask = padded("ids", rows.dense[PADDING_ID][:1])
        batch = {"input_ids": ids, "attention_mask": mask}
        if "type_ids" in rows.ragged:
            batch["token_type_ids"] = padded("type_ids", 0)[0]
        if "labels" in rows.dense:
            batch["labels"] = rows.dense["labels"].copy()
        else:
            batch["labels"] = np.where(padded("targets", 0)[0], ids, NO_LABEL)
        return batch | self._extra.collate(rows)

    def measurer(self) -> Measurer:
        return FieldsMeasurer(self._config)

    def describe(self, batch: NumpyBatch) -> str:
        return describe_fields(self._config, batch)

    def _record(self, query: Query, classes: dict[str, int], row: Json) -> Json | Bad:
        source = query.source
        record: Json = {"extra": self._extra.values([row[name] for name in self._extra.names])}
        if self._config.label is not None:
            record["label"] = label_number(row[str(self._config.label)], classes)
        if source.has_responses:
            made = response_record(row, query, self._has_template)
            parts = record["responses"] = made if isinstance(made, list) else [made]
        else:
            parts = record["texts"] = [text_cell(name, row[str(name)]) for name in _text_columns(source)]
            record["is_marked"] = source.special_tokens == "ids"
        return next((each for each in (*parts, *record.values()) if isinstance(each, Bad)), record)


def _text_columns(source: SourceConfig) -> list[str | int]:
    return [
        text_column_of(source),
        *([] if source.second_text_column is None else [source.second_text_column]),
    ]
