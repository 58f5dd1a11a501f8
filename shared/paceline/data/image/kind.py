"""The `image` kind. A batch has `images`, float32 [rows, channels, size, size] in [-1, 1], and `labels`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.data.base_kind import Encoder, Kind, Measurer
from paceline.data.extra_columns import ExtraColumns
from paceline.data.formats.base import File, Query
from paceline.data.formats.user_source import names_user_source, scan_user_source
from paceline.data.image.columns import class_of
from paceline.data.image.decoding import BadPicture, check_picture
from paceline.data.image.encoder import ImageEncoder
from paceline.data.image.image_set import read_image_set
from paceline.data.image.inspection import ImageMeasurer
from paceline.data.image.scan import scan_pictures
from paceline.data.records import Bad, Block, Cells
from paceline.data.rows import NumpyBatch, Rows

_CHUNK_PIXEL_BYTES = 8 << 20
_OTHER_CLASS = Bad("its class is not one of the training data")


class ImageKind(Kind):
    chunk_bytes = 4 << 20

    def __init__(self, config: DataConfig) -> None:
        self._config, self._extra = config, ExtraColumns(config)
        self.chunk_records = min(max(_CHUNK_PIXEL_BYTES // (config.channels * config.crop_size**2), 1), 256)

    def query(self, source: SourceConfig) -> Query:
        return Query(self._config, source, ["image", *self._extra.names], ["label", "name"])

    def pin(self) -> Json | None:
        return self._extra.pin()

    def scan(self, query: Query, split: Split) -> Iterator[File]:
        if not names_user_source(query.source, split):
            return scan_pictures(query, split)
        if self._config.balance_classes:
            raise InputError("balance_classes works on class folders and LSUN, not on a source of your own")
        return scan_user_source(query, split)

    def read_cells(self, query: Query, file: File, unit: int, start: int) -> Iterator[Cells]:
        if file.counts == "picture":
            return read_image_set(file, query, unit, start)
        return super().read_cells(query, file, unit, start)

    def records(self, cells: Cells, query: Query, file: File) -> Block:
        images, *extra, labels, names = cells.columns
        keep = np.ones(len(labels), np.bool_)
        if file.layout.get("labelled") and self._config.labels is not False:
            classes = {name: label for label, name in enumerate(file.layout.get("classes", ()))}
            labels = [_label(cell, classes, file) for cell in labels]
            if self._config.classes:  # Those are the ones to read.
                keep = np.array([label is not _OTHER_CLASS for label in labels], np.bool_)
        elif self._config.labels is False:
            labels = [None] * len(labels)
        rows = zip(images, labels, names, strict=True)
        augment = file.layout["split"] == "train" and self._config.augment is not False
        records = [_record(query, *row, augment) for row in rows]
        for index, values in enumerate(map(self._extra.values, zip(*extra, strict=True))):
            if not isinstance(record := records[index], Bad):
                records[index] = (
                    Bad(f"{record['name']}: {values.reason}")
                    if isinstance(values, Bad)
                    else record | {"extra": values}
                )
        sizes = [1 if isinstance(record, Bad) else len(record["image"]) for record in records]
        return Block(cells.places, records, np.array(sizes, np.int64)).where(keep)

    def encoder(self) -> Encoder:
        return ImageEncoder(self._config)

    def collate(self, rows: Rows) -> NumpyBatch:
        pixels, labels, sound = (rows.dense[name] for name in ("pixels", "labels", "sound"))
        batch = {"labels": labels.copy(), **self._extra.collate(rows)}
        if not sound.all():
            if not sound.any():
                raise InputError("no picture of a batch decodes; remove those that the log names as damaged")
            pixels, batch = pixels[sound], {name: each[sound] for name, each in batch.items()}
        images = pixels.astype(np.float32)
        if pixels.dtype == np.uint8:  # A transform's own numbers stay as they are.
            images /= 127.5
            images -= 1
        return {"images": images, **batch}

    def measurer(self) -> Measurer:
        return ImageMeasurer(self._config)

    def describe(self, batch: NumpyBatch) -> str:
        images = batch["images"]
        return (
            f"images  {images.dtype} {list(images.shape)}, from {images.min():.2f} to {images.max():.2f} "
            f"(--sheet FILE.png draws them)\nlabels  {batch['labels'].tolist()}"
        )


def _label(cell: Any, classes: dict[str, int], file: File) -> Any:
    if file.format == "own" and cell is not None:
        return cell
    if (name := class_of(cell, classes)) is None:
        return Bad("it has no label; if none is wanted, set labels = false")
    if "classes" in file.layout:
        return classes.get(name, _OTHER_CLASS)
    return int(name) if name.isdecimal() else name


def _record(query: Query, image: Any, label: Any, name: Any, augment: bool) -> dict[str, Any] | Bad:
    if isinstance(image, dict):  # As `datasets` stores a picture.
        image, name = image.get("bytes"), name or image.get("path")
    # A file's name need not be valid Unicode, and a message must be.
    name = "" if name is None or isinstance(name, Bad) else str(name).encode(errors="replace").decode()
    if reason := _fault(query, image, label):
        return Bad(f"{name}: {reason}" if name else reason)
    return {"image": image, "label": label or 0, "name": name, "augment": augment}


def _fault(query: Query, image: Any, label: Any) -> str | None:
    if isinstance(image, Bad):
        return image.reason
    if isinstance(label, Bad):
        return label.reason
    if not isinstance(image, bytes):
        return f"'image' holds {type(image).__name__}, not the bytes of a picture's file"
    if label is not None and not (isinstance(label, int) and abs(label) < 1 << 63):
        return f"'label' holds {label!r:.40}, not a whole number"
    if len(image) > query.record_limit:
        return query.too_large.reason
    try:
        check_picture(image)
    except BadPicture as error:
        return str(error)
    return None
