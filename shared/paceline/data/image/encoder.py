"""Turns pictures into rows of 8-bit pixels: one row for each record, always.

A record is `{"image": bytes, "label": int, "name": str, "augment": bool}`, of which only `image` is needed.
The loader has already left out the pictures that it could tell were bad. One that fails only here keeps
its row, marked as not `sound`, so that a rank knows every row's position without decoding the others'.
"""

from typing import Any

import numpy as np

from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.image.decoding import BadPicture, Crop, crop_picture
from paceline.data.order.shuffle import derive_seed, uniform
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Array, Rows


class ImageEncoder:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._shape = (config.crop_size, config.crop_size, config.channels)

    def encode(self, chunk: Chunk) -> tuple[Rows, RecordCounts]:
        return self.encode_between(chunk, 0, len(chunk.records))

    def encode_between(self, chunk: Chunk, start: int, stop: int) -> tuple[Rows, RecordCounts]:
        """A row depends only on its record, its index and the chunk's seed."""
        records = chunk.records[start:stop]
        draws = uniform(derive_seed(chunk.seed, "crops"), np.arange(3 * start, 3 * stop)).reshape(-1, 3)
        pixels = np.zeros((len(records), self._shape[2], *self._shape[:2]), np.uint8)
        sound = np.ones(len(records), np.bool_)
        refused = {}
        for row, (record, draw) in enumerate(zip(records, draws.tolist(), strict=True)):
            try:
                pixels[row] = self._pixels(record, *draw).transpose(2, 0, 1)
            except BadPicture as error:
                sound[row], refused[start + row] = False, f"{record.get('name') or 'image'}: {error}"
        labels = np.array([record.get("label", 0) for record in records], np.int64)
        rows = Rows({"pixels": pixels, "labels": labels, "sound": sound}, {})
        return rows, chunk.count_bad(refused) if refused else RecordCounts()

    def _pixels(self, record: dict[str, Any], across: float, down: float, coin: float) -> Array:
        config, augment = self._config, record.get("augment", False)
        if not augment or config.crop == "center":
            across = down = 0.5
        crop = Crop(config.short_side, config.crop_size, across, down)
        square = crop_picture(record["image"], crop, "L" if config.channels == 1 else "RGB")
        pixels = np.frombuffer(square.tobytes(), np.uint8).reshape(self._shape)
        return pixels[:, ::-1] if augment and config.flip and coin < 0.5 else pixels
