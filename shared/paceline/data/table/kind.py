"""The `table` kind. For B rows, N numeric, C single-valued and M multi-valued columns, a batch has:

labels       float32 [B]      only if the job names a label, and [B, L] if it names several
weights      float32 [B]      only with a weight_column
numeric      float32 [B, N]   0 where missing
missing      float32 [B, N]   1 where missing
keys         int64 [B, C]
bag_offsets  int64 [B, M]     where each bag starts in the next two, as torch's EmbeddingBag takes it
bag_keys     int64 [values]
bag_weights  float32 [values]
NAME         int64 [B, size]  for each of `sequences`, with NAME_mask
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.config.section import spell
from paceline.data.base_kind import Encoder, Kind, Measurer
from paceline.data.extra_columns import ExtraColumns
from paceline.data.formats.base import File, Query
from paceline.data.formats.dispatch import read_cells
from paceline.data.listing.file_scan import scan_files
from paceline.data.order.shuffle import permutation
from paceline.data.records import Bad, Block, Cells
from paceline.data.rows import NumpyBatch, Rows, offsets_of, ranges
from paceline.data.table.cells import RecordMaker, spell_label
from paceline.data.table.encoder import TableEncoder
from paceline.data.table.inspection import TableMeasurer, describe_rows

_ENOUGH_ROWS = 2_000_000
_ENOUGH_UNITS = 32


class TableKind(Kind):
    chunk_records = 16384
    chunk_bytes = 1 << 20

    def __init__(self, config: DataConfig) -> None:
        self._config, self._extra = config, ExtraColumns(config)
        self._makers = {rules: RecordMaker(config, rules) for rules in (1, 2)}

    def query(self, source: SourceConfig) -> Query:
        return Query(self._config, source, [*self._makers[2].columns, *self._extra.names])

    def scan(self, query: Query, split: Split) -> Iterator[File]:
        if self._config.positive is None or query.source.held_out(split):
            return scan_files(query, split)
        files = list(scan_files(query, split))
        _check_has_positive(query, files, split)
        return iter(files)

    def records(self, cells: Cells, query: Query, file: File) -> Block:
        own = len(self._makers[file.rules].columns)
        block = self._makers[file.rules].make(Cells(cells.places, cells.columns[:own]), query)
        for index, extra in enumerate(map(self._extra.values, zip(*cells.columns[own:], strict=True))):
            if not isinstance(record := block.records[index], Bad):
                block.records[index] = extra if isinstance(extra, Bad) else [*record, *extra]
        return block

    def pin(self) -> Json | None:
        return self._extra.pin()

    def encoder(self) -> Encoder:
        return TableEncoder(self._config)

    def collate(self, rows: Rows) -> NumpyBatch:
        dense, sizes = rows.dense, rows.dense["bag_sizes"]
        missing = np.isnan(dense["numeric"])
        batch: NumpyBatch = {
            **{name: dense[name].copy() for name in ("labels", "weights") if name in dense},
            "numeric": np.where(missing, np.float32(0), dense["numeric"]),
            "missing": missing.astype(np.float32),
            "keys": dense["keys"].copy(),
            "bag_offsets": offsets_of(sizes.reshape(-1))[:-1].reshape(sizes.shape),
            "bag_keys": rows.ragged["bag_keys"].values.copy(),
            "bag_weights": rows.ragged["bag_weights"].values.copy(),
            **self._extra.collate(rows),
        }
        for name, size in (self._config.sequences or {}).items():
            bag = list(map(str, self._config.multi_valued)).index(name)
            kept = sizes[:, bag].clip(max=size).astype(np.int64)
            batch[f"{name}_mask"] = (np.arange(size) < kept[:, None]).astype(np.int64)
            batch[name] = np.zeros((len(kept), size), np.int64)
            places = ranges(batch["bag_offsets"][:, bag] + sizes[:, bag] - kept, kept)
            batch[name][batch[f"{name}_mask"] == 1] = batch["bag_keys"][places]
        return batch

    def measurer(self) -> Measurer:
        return TableMeasurer(self._config)

    def describe(self, batch: NumpyBatch) -> str:
        return describe_rows(self._config, batch)


def _check_has_positive(query: Query, files: list[File], split: Split) -> None:
    """Otherwise every label would be 0. It reads from all over the data, which may be sorted by label."""
    spelt = partial(spell_label, decimal=query.config.decimal)
    positive, labels = set(map(spelt, query.config.positive or ())), Counter[object]()
    units = [(file, unit) for file in files for unit in range(file.units)]
    for count, index in enumerate(permutation(0, len(units)).tolist()):
        if count >= _ENOUGH_UNITS and labels.total() >= _ENOUGH_ROWS:
            break
        for cells in read_cells(query, *units[index]):
            found = Counter(
                cell
                for column in cells.columns[: len(query.config.label_columns)]
                for cell in column
                if not isinstance(cell, Bad | list | dict)
            )
            if not positive.isdisjoint(map(spelt, found)):
                return
            labels.update(found)
    if labels:
        held = ", ".join(f"{str(label).strip()!r:.40} ({count:,})" for label, count in labels.most_common(10))
        raise InputError(
            f"positive = {spell(query.config.positive)} matches no label of the {split} data, which holds: "
            f"{held}. List each spelling that means 1."
        )
