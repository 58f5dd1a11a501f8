"""Turns pictures into rows of 8-bit pixels: one row for each record, always.

A record is `{"image": bytes, "label": int, "name": str, "augment": bool}`, of which only `image` is needed.
The loader has already left out the pictures that it could tell were bad. One that fails only here keeps
its row, marked as not `sound`, so that a rank knows every row's position without decoding the others'.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.extra_columns import ExtraColumns
from paceline.data.image.decoding import BadPicture, Crop, crop_decoded, crop_picture, whole_picture
from paceline.data.image.transform import SeededTransform, as_numbers
from paceline.data.order.shuffle import derive_seed, uniform
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import NumpyArray, Rows


class ImageEncoder:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._mode, self._extra = "L" if config.channels == 1 else "RGB", ExtraColumns(config)
        self._transform = SeededTransform(config.transform) if config.transform else None
        self._blank = np.zeros((config.channels, config.crop_size, config.crop_size), np.uint8)

    def encode(self, chunk: Chunk) -> tuple[Rows, RecordCounts]:
        return self.encode_between(chunk, 0, len(chunk.records))

    def encode_between(self, chunk: Chunk, start: int, stop: int) -> tuple[Rows, RecordCounts]:
        """A row depends only on its record, its index and the chunk's seed."""
        records = chunk.records[start:stop]
        draws = uniform(derive_seed(chunk.seed, "crops"), np.arange(3 * start, 3 * stop)).reshape(-1, 3)
        pixels: dict[int, NumpyArray] = {}
        refused = {}
        for index, (record, draw) in enumerate(zip(records, draws.tolist(), strict=True), start):
            try:
                pixels[index] = self._pixels(
                    record, draw, derive_seed(chunk.seed, "transform", index) if self._transform else 0
                )
            except BadPicture as error:
                refused[index] = f"{record.get('name') or 'image'}: {error}"
        blank = np.zeros_like(next(iter(pixels.values())) if pixels else self._any_pixels())
        if len(shapes := {(each.dtype.name, *each.shape) for each in pixels.values()}) > 1:
            raise InputError(f"data.transform must give one shape, and gives {min(shapes)} and {max(shapes)}")
        dense = {
            "pixels": np.array(
                [pixels.get(index, blank) for index in range(start, stop)], blank.dtype
            ).reshape(-1, *blank.shape),
            "labels": np.array([record.get("label", 0) for record in records], np.int64),
            "sound": np.array([index in pixels for index in range(start, stop)], np.bool_),
        }
        rows = self._extra.added_to(Rows(dense, {}), [record.get("extra", ()) for record in records])
        return rows, chunk.count_bad(refused) if refused else RecordCounts()

    def _pixels(self, record: dict[str, Any], draw: list[float], seed: int) -> NumpyArray:
        augment = record.get("augment", False)
        if self._transform:
            return self._transformed(whole_picture(record["image"], self._mode), augment, seed)
        return self._square(partial(crop_picture, record["image"]), augment, *draw)

    def _transformed(self, picture: Image.Image, augment: bool, seed: int) -> NumpyArray:
        """Several views of the picture are stacked."""
        assert self._transform
        result = self._transform(picture, augment, seed)
        views = list(result) if isinstance(result, list | tuple) else [result]
        draws = uniform(seed, np.arange(3 * len(views))).reshape(-1, 3).tolist()
        arrays = [
            self._square(partial(crop_decoded, view), augment, *draw)
            if isinstance(view, Image.Image)
            else as_numbers(view)
            for view, draw in zip(views, draws, strict=True)
        ]
        if len({(each.dtype, each.shape) for each in arrays}) != 1:
            raise InputError("data.transform must give views of one kind and shape")
        return np.stack(arrays) if isinstance(result, list | tuple) else arrays[0]

    def _any_pixels(self) -> NumpyArray:
        """For their shape."""
        side = self._config.short_side
        return (
            self._transformed(Image.new(self._mode, (side, side)), False, 0)
            if self._transform
            else self._blank
        )

    def _square(
        self, cut: Callable[[Crop, str], Image.Image], augment: bool, across: float, down: float, coin: float
    ) -> NumpyArray:
        config, size = self._config, self._config.crop_size
        if not augment or config.crop == "center":
            across = down = 0.5
        square = cut(Crop(config.short_side, size, across, down, config.crop == "whole"), self._mode)
        pixels = np.frombuffer(square.tobytes(), np.uint8).reshape(size, size, -1).transpose(2, 0, 1)
        return pixels[..., ::-1] if augment and config.flip and coin < 0.5 else pixels
