"""From records to predictions, in the same way for a file, a request and a call in Python.

A matrix product rounds differently for each number of rows. So a table's rows are always computed in blocks
of one size, and a record's prediction does not depend on which others come with it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.config.job import Job
from paceline.data.chunk import Chunk
from paceline.data.given_records import block_of, stand_in_file
from paceline.data.kinds import kind_of
from paceline.data.records import Bad
from paceline.data.rows import Rows
from paceline.model.restored_model import RestoredModel

Prediction = float | list[float] | str
_BLOCK_ROWS = 64
_ONLY_FOR_TRAINING = {
    *("validation", "test", "preset", "dataset", "subset", "revision", "split", "validation_split"),
    *("test_split", "mix", "max_samples", "min_length", "drop_last", "label", "positive", "negative"),
    *("mix_by", "weights_from_step", "classes", "further_labels", "weight_column", "split_column"),
    *("validation_from", "test_from", "stream", "stream_url", "stream_start", "stream_delay", "follow"),
}


def unlabelled_settings(job: Job, path: str) -> Json:
    """The `[data]` section for new records, which are all wanted, in their order."""
    data, settings = job.data, job.data.model_dump(exclude_defaults=True, exclude=_ONLY_FOR_TRAINING)
    settings.update(path=path, shuffle=False, on_bad_record="stop")
    if data.kind == "image":
        settings.update(augment=False, balance_classes=False, labels=False)
    if data.kind == "text" and data.has_text_fields:
        settings.update(extra_columns=data.extra_columns or {}, min_length=0)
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
        """Each as the encoder takes it, or a Bad."""
        block = block_of(self._kind, self._query, self._file, records, 0)
        kept = dict(zip(block.places.tolist(), block.records, strict=True))
        return [kept.get(place) or Bad("it is empty") for place in range(len(records))]

    def predict(self, good: list[Any]) -> list[Prediction]:
        """For records from `read`."""
        rows, counts = self._encoder.encode(Chunk(good, 0))
        if counts.faults or len(rows) != len(good):
            raise InputError(
                counts.faults[0]["reason"] if counts.faults else "a record does not make one row"
            )
        return list(self.for_rows(rows))

    def for_rows(self, rows: Rows) -> Iterator[Prediction]:
        is_table = self.config.kind == "table"
        for part in rows.in_parts(_BLOCK_ROWS if is_table else self.config.batch_size):
            count = len(part)
            yield from self._compute(part.at(np.arange(_BLOCK_ROWS) % count) if is_table else part, count)

    def _compute(self, rows: Rows, count: int) -> list[Prediction]:
        restored = self._restored
        batch = {name: torch.from_numpy(each) for name, each in self._kind.collate(rows).items()}
        with restored.computing(restored.job.seed):
            values = restored.recipe.predict(restored.model, restored.placement.move(batch))
        if not isinstance(values, torch.Tensor):
            return [str(each) for each in values[:count]]
        numbers = [
            [float(f"{each:.9g}") for each in row]
            for row in values[:count].reshape(len(values[:count]), -1).tolist()
        ]
        return [row if values.ndim > 1 else row[0] for row in numbers]
