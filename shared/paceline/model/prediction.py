"""From records to predictions, in the same way for a file, a request and a call in Python.

A matrix product rounds differently for each number of rows, and for each place among them. So a table's rows
are computed in blocks of one size, each at a place that follows from its contents. A record's prediction then
does not depend on which others come with it.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.config.data_source import SPLIT_KEYS
from paceline.config.job import Job
from paceline.data.chunk import Chunk
from paceline.data.dict_records import block_of, stand_in_file
from paceline.data.kinds import kind_of
from paceline.data.records import Bad
from paceline.data.rows import Rows
from paceline.model.restored_model import RestoredModel

Prediction = float | list[float] | str
_BLOCK_ROWS, _TABLE_BATCH = 64, 16384
_ONLY_FOR_TRAINING = {
    *("validation", "test", "preset", "dataset", "subset", "revision", *SPLIT_KEYS),
    *("mix", "max_samples", "min_length", "drop_last", "label", "positive", "negative"),
    *("mix_by", "weights_from_step", "classes", "further_labels", "weight_column"),
    *("stream", "stream_url", "stream_start", "stream_delay", "follow"),
}


def unlabelled_settings(job: Job, path: str) -> Json:
    """The `[data]` section for new records, which are all wanted, in their order."""
    data, settings = job.data, job.data.model_dump(exclude_defaults=True, exclude=_ONLY_FOR_TRAINING)
    settings.update(path=path, shuffle=False, split_column=False, on_bad_record="stop")
    if data.kind == "image":
        settings.update(augment=False, balance_classes=False, labels=False)
    if data.kind == "text" and data.has_text_fields:
        settings.update(extra_columns=data.extra_columns or {}, min_length=0)
    if data.kind == "table":
        settings.update(label=None, batch_size=_TABLE_BATCH)
    if job.model.recipe == "ctr":
        settings.pop("extra_columns", None)
    return settings


class Predictor:
    def __init__(self, restored: RestoredModel) -> None:
        self._restored, self.config = restored, DataConfig.parse(unlabelled_settings(restored.job, "records"))
        self._kind = kind_of(self.config)
        self._query, self._encoder = self._kind.query(self.config.sources("train")[0]), self._kind.encoder()
        self._file = stand_in_file("records", self._query)

    def read(self, records: Sequence[Any]) -> list[Any]:
        """Each as the encoder takes it."""
        block = block_of(self._kind, self._query, self._file, records, 0)
        kept = dict(zip(block.places.tolist(), block.records, strict=True))
        for place in range(len(records)):
            if isinstance(record := kept.get(place) or Bad("it is empty"), Bad):
                raise InputError(f"record {place}: {record.reason}")
        return block.records

    def predict(self, good: list[Any]) -> list[Prediction]:
        """For records from `read`."""
        rows, counts = self._encoder.encode(Chunk(good, 0))
        if counts.faults or len(rows) != len(good):
            raise InputError(
                counts.faults[0]["reason"] if counts.faults else "a record does not make one row"
            )
        return self.for_rows(rows)

    def for_rows(self, rows: Rows) -> list[Prediction]:
        if self.config.kind != "table":
            return [
                each for part in rows.in_parts(self.config.batch_size) for each in self._compute(part, None)
            ]
        contents, blocks, depths = _contents(rows), list[dict[int, int]](), Counter[int]()
        for content, row in {content: row for row, content in enumerate(contents)}.items():
            if depths[place := xxh3_64_intdigest(content) % _BLOCK_ROWS] == len(blocks):
                blocks.append({})
            blocks[depths[place]][place] = row
            depths[place] += 1
        found: dict[bytes, Prediction] = {}
        for block in blocks:
            padded = rows.at(np.array([block.get(place, 0) for place in range(_BLOCK_ROWS)]))
            found.update(
                zip(
                    (contents[row] for row in block.values()), self._compute(padded, list(block)), strict=True
                )
            )
        return [found[content] for content in contents]

    def _compute(self, rows: Rows, wanted: list[int] | None) -> list[Prediction]:
        restored = self._restored
        batch = {name: torch.from_numpy(each) for name, each in self._kind.collate(rows).items()}
        with restored.computing(restored.job.seed):
            values = restored.recipe.predict(restored.model, restored.placement.move(batch))
        if not isinstance(values, torch.Tensor):
            return [str(values[at]) for at in wanted or range(len(values))]
        values = values[wanted] if wanted else values
        numbers = [[float(f"{each:.9g}") for each in row] for row in values.reshape(len(values), -1).tolist()]
        return [row if values.ndim > 1 else row[0] for row in numbers]


def _contents(rows: Rows) -> list[bytes]:
    """Equal for equal rows only."""
    dense = [
        np.ascontiguousarray(each).reshape(len(rows), -1).view(np.uint8)
        for each in rows.dense.values()
        if each.size
    ]
    parts = [list(map(bytes, np.concatenate(dense, axis=1)))]
    for ragged in rows.ragged.values():
        raw, edges = ragged.values.tobytes(), (ragged.offsets * ragged.values.itemsize).tolist()
        parts.append([(stop - start).to_bytes(8) + raw[start:stop] for start, stop in pairwise(edges)])
    return list(map(b"".join, zip(*parts, strict=True)))
