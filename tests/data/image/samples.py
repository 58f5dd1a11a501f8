"""Pictures that can be told apart after any crop, and the folders and databases that hold them."""

import hashlib
import io
import json
import tarfile

import lmdb
import numpy as np
import pyarrow.parquet
from PIL import Image

from tests.data.samples import write

KEYS = {"kind": "image", "load_size": 8, "crop_size": 6}


def saved(image, format="PNG", **options):
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def numbered(number):
    """Its red says its number everywhere. Its green and blue say where a pixel lies."""
    down, across = np.mgrid[:12, :16]
    return Image.fromarray(np.dstack([np.full_like(down, number), across * 16, down * 20]).astype(np.uint8))


def scene(width=120, height=160):
    """Smooth, and different under every turn and flip."""
    down, across = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((np.dstack([across, down, across * down]) * 255).astype(np.uint8))


def write_folders(root, first=0, **counts):
    """Class folders of numbered pictures. Returns each number's class."""
    classes = dict(enumerate((name for name, count in counts.items() for _ in range(count)), first))
    for number, name in classes.items():
        write(root / name / f"{number}.png", saved(numbered(number)))
    return classes


def write_database(path, numbers):
    path.mkdir(parents=True)
    with lmdb.open(str(path)) as database, database.begin(write=True) as transaction:
        for number in numbers:
            key = hashlib.sha1(bytes([number])).hexdigest().encode()
            transaction.put(key, saved(numbered(number), "WEBP", lossless=True))


def write_shard(path, labels, first=0):
    """WebDataset. A label that is a dict goes into a JSON member."""
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as shard:
        for number, label in enumerate(labels, first):
            members = {
                "png": saved(numbered(number)),
                "json" if isinstance(label, dict) else "cls": json.dumps(label).encode(),
            }
            for ending, data in members.items():
                header = tarfile.TarInfo(f"{number:04}.{ending}")
                header.size = len(data)
                shard.addfile(header, io.BytesIO(data))
    return str(path)


def write_parquet(path, count, **columns):
    pictures = [{"bytes": saved(numbered(number)), "path": f"{number}.png"} for number in range(count)]
    pyarrow.parquet.write_table(pyarrow.table({"image": pictures, **columns}), path, row_group_size=8)
    return str(path)


def undecodable():
    """A JPEG whose segments are all in place, but whose scan names a component that it lacks."""
    data = bytearray(saved(scene(), "JPEG"))
    data[data.index(b"\xff\xda") + 5] = 99
    return bytes(data)


def pixels_of(images):
    return ((np.asarray(images) + 1) * 127.5).round().astype(int)


def numbers_in(batches):
    return [number for batch in batches for number in pixels_of(batch["images"])[:, 0, 0, 0].tolist()]


def labels_in(batches):
    return [label for batch in batches for label in batch["labels"].tolist()]
