"""Turns a chunk of the records of `fields_kind` into rows, one for each that is good and fits."""

from functools import cached_property

import numpy as np

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.extra_columns import PADDING_ID, ExtraColumns
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import NumpyArray, Ragged, Rows
from paceline.data.text.encoder import TextEncoder, check_pin
from paceline.data.text.field_tokenizer import FieldTokenizer

_Labelled = tuple[NumpyArray, NumpyArray]


class FieldsEncoder:
    def __init__(self, config: DataConfig) -> None:
        self._config, self._source = config, config.sources("train")[0]
        self._tokenizer, self._extra = FieldTokenizer(config), ExtraColumns(config)

    def encode(self, chunk: Chunk) -> tuple[Rows, RecordCounts]:
        check_pin(self._tokenizer.vocabulary, chunk)
        plain = {index: record for index, record in enumerate(chunk.records) if "texts" in record}
        encoded = self._tokenizer.encode(
            [each["texts"] for each in plain.values()], [each["is_marked"] for each in plain.values()]
        )
        ids = dict(zip(plain, np.split(encoded.ids.values, encoded.ids.offsets[1:-1]), strict=False))
        results = [
            [(ids[index], np.ones(len(ids[index]), np.bool_))]
            if index in ids
            else self._encode_responses(record)
            for index, record in enumerate(chunk.records)
        ]
        refused = {index: each for index, each in enumerate(results) if isinstance(each, str)}
        kept = {
            index: each
            for index, each in enumerate(results)
            if not isinstance(each, str) and all(len(side) <= self._config.max_length for side, _ in each)
        }
        overlong = len(results) - len(refused) - len(kept)
        counts = RecordCounts(counts={"cut_documents": encoded.cut, "overlong_conversations": overlong})
        counts += chunk.count_bad(refused, self._config.cache_dir)
        counts += chunk.count_tokens(
            kept, np.array([sum(len(side) for side, _ in each) for each in kept.values()])
        )
        rows = self._rows([chunk.records[index] for index in kept], list(kept.values()))
        if self._source.second_text_column is not None:
            rows.ragged["type_ids"] = encoded.type_ids
        return rows, counts

    def _encode_responses(self, record: Json) -> list[_Labelled] | str:
        sides = []
        for result in map(self._responses.encode_response, record["responses"]):
            if isinstance(result, str):
                return result
            if len(result) > 1:
                return "this chat template drops the reasoning of an earlier answer, so it takes several rows"
            sides += result
        return sides

    @cached_property
    def _responses(self) -> TextEncoder:
        return TextEncoder(self._config)

    def _rows(self, records: list[Json], results: list[list[_Labelled]]) -> Rows:
        dense = {PADDING_ID: np.full(len(records), self._tokenizer.pad_id, np.uint32)}
        if self._config.label is not None:
            dense["labels"] = np.array([each["label"] for each in records], np.int64)
        ragged = {}
        for at, side in enumerate(["", "rejected "] if self._source.chosen_column else [""]):
            ragged[f"{side}ids"] = Ragged.from_rows([each[at][0] for each in results], np.uint32)
            ragged[f"{side}targets"] = Ragged.from_rows([each[at][1] for each in results], np.bool_)
        return self._extra.added_to(Rows(dense, ragged), [each["extra"] for each in records])
