"""The `table` kind. For B rows, N numeric, C single-valued and M multi-valued columns, a batch has:

labels       float32 [B]      only if the job names a label
numeric      float32 [B, N]   0 where missing
missing      float32 [B, N]   1 where missing
keys         int64 [B, C]
bag_offsets  int64 [B, M]     where each bag starts in the next two, as torch's EmbeddingBag takes it
bag_keys     int64 [values]
bag_weights  float32 [values]
"""

from collections.abc import Iterator

import numpy as np

from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.data.formats.base import File, Query
from paceline.data.kinds import Encoder, Measurer
from paceline.data.records import Block, Cells
from paceline.data.rows import Batch, Rows, offsets_of
from paceline.data.table.cells import RecordMaker
from paceline.data.table.encoder import TableEncoder
from paceline.data.table.inspection import TableMeasurer, describe_rows


class TableKind:
    chunk_records = 16384
    chunk_bytes = 1 << 20

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._makers = {rules: RecordMaker(config, rules) for rules in (1, 2)}

    def query(self, source: SourceConfig) -> Query:
        return Query(self._config, source, self._makers[2].columns)

    def survey(self, query: Query, split: Split) -> Iterator[File]:
        from paceline.data.file_survey import survey_files
        from paceline.data.table.labels import check_has_positive

        if self._config.positive is None or query.source.held_out(split):
            return survey_files(query, split)
        files = list(survey_files(query, split))
        check_has_positive(query, files, split)
        return iter(files)

    def pin(self) -> None:
        return None

    def records(self, cells: Cells, query: Query, file: File) -> Block:
        return self._makers[file.rules].make(cells, query)

    def encoder(self) -> Encoder:
        return TableEncoder(self._config)

    def rank_pipeline(self) -> None:
        """Only parsing a row shows whether it is bad, and so which rows the next batch holds."""

    def collate(self, rows: Rows) -> Batch:
        dense, sizes = rows.dense, rows.dense["bag_sizes"]
        missing = np.isnan(dense["numeric"])
        return {
            **({"labels": dense["labels"].copy()} if "labels" in dense else {}),
            "numeric": np.where(missing, np.float32(0), dense["numeric"]),
            "missing": missing.astype(np.float32),
            "keys": dense["keys"].copy(),
            "bag_offsets": offsets_of(sizes.reshape(-1))[:-1].reshape(sizes.shape),
            "bag_keys": rows.ragged["bag_keys"].values.copy(),
            "bag_weights": rows.ragged["bag_weights"].values.copy(),
        }

    def measurer(self) -> Measurer:
        return TableMeasurer(self._config)

    def describe(self, batch: Batch) -> str:
        return describe_rows(self._config, batch)
