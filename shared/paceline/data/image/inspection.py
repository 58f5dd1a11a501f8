"""What `paceline-loader inspect` says about pictures, and a sheet to look at them on."""

import io
import math
from collections import Counter

import numpy as np
from PIL import Image

from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.image.scan import class_names
from paceline.data.rows import NumpyArray, Rows

_GAP = 2
_CLASSES_SHOWN = 20


class ImageMeasurer:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._labels: Counter[int] = Counter()
        self._short_sides: list[int] = []

    def add(self, chunk: Chunk, rows: Rows) -> None:
        self._labels.update(rows.dense["labels"][rows.dense["sound"]].tolist())
        for record, sound in zip(chunk.records, rows.dense["sound"], strict=True):
            if sound and (side := _short_side(record["image"])):
                self._short_sides.append(side)

    def facts(self) -> dict[str, str]:
        names = dict(enumerate(class_names(self._config)))
        labels = sorted(names.keys() | self._labels.keys())
        shown = [f"{each} {names.get(each, '')}".strip() + f" ({self._labels[each]:,})" for each in labels]
        more = f", and {len(shown) - _CLASSES_SHOWN:,} more" if len(shown) > _CLASSES_SHOWN else ""
        facts = {"classes": ", ".join(shown[:_CLASSES_SHOWN]) + more}
        if sides := sorted(self._short_sides):
            small = sum(side < self._config.short_side for side in sides)
            facts["short sides"] = (
                f"{sides[0]:,} to {sides[-1]:,} pixels; median {sides[len(sides) // 2]:,}; "
                f"{small:,} are enlarged to {self._config.short_side}"
            )
        return facts


def draw_sheet(images: NumpyArray) -> Image.Image:
    """Images of [rows, channels, height, width], in [-1, 1], as a grid."""
    count, _, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    size = columns * (width + _GAP) + _GAP, -(-count // columns) * (height + _GAP) + _GAP
    sheet = Image.new("RGB", size, "white")
    pixels = ((images.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8).transpose(0, 2, 3, 1)
    for index, square in enumerate(pixels):
        row, column = divmod(index, columns)
        corner = column * (width + _GAP) + _GAP, row * (height + _GAP) + _GAP
        sheet.paste(Image.fromarray(np.broadcast_to(square, (height, width, 3))), corner)
    return sheet


def _short_side(data: bytes) -> int | None:
    try:
        return min(Image.open(io.BytesIO(data)).size)
    except Exception:  # Its metadata is broken, which decoding passes over.
        return None
