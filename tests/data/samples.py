"""Seeded documents, the files that hold them, and the pipeline in its plainest form."""

import csv
import io
import json
import random
from itertools import islice
from pathlib import Path

import tomli_w

from paceline.config.data import DataConfig
from paceline.data.counting import read_in_order
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import list_files
from paceline.data.order.plan import Plan
from paceline.data.pipeline import run_inline
from paceline.data.records import Bad

WORDS = ["pace", "line", "rider", "wheel", "été", "道", 'say "go"', "a,b", "NA", "null", "x;y", "wind"]


def documents(count, tag="doc", words=8, seed=0):
    """Distinct documents, some of several lines, each starting with `tag` and its number."""
    rng = random.Random(f"{tag}{seed}")
    return [
        f"{tag}{index} " + rng.choice([" ", " ", "\n"]).join(rng.choices(WORDS, k=rng.randint(1, 2 * words)))
        for index in range(count)
    ]


def as_text(texts):
    return "\n\n".join(texts).encode() + b"\n"


def as_jsonl(texts):
    return "".join(
        json.dumps({"id": i, "text": t}, ensure_ascii=False) + "\n" for i, t in enumerate(texts)
    ).encode()


def as_json(texts):
    return json.dumps([{"id": i, "text": t} for i, t in enumerate(texts)], indent=1).encode()


def as_csv(texts, delimiter=",", header=True):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "text")] * header + list(enumerate(texts)))
    return out.getvalue().encode()


def as_parquet(texts, rows_per_group=25):
    import pyarrow
    import pyarrow.parquet

    out = io.BytesIO()
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    pyarrow.parquet.write_table(table, out, row_group_size=rows_per_group, write_page_checksum=True)
    return out.getvalue()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


def write_job(folder, seed=0, name="job.toml", **data):
    job = {"seed": seed, "data": data, "model": {"recipe": "lm"}, "train": {"steps": 1}}
    return write(folder / name, tomli_w.dumps(job).encode())


def settings(**data):
    return DataConfig.parse(data)


def read(path=None, split="train", **data):
    """Every record in file order, with each bad one as its fault."""
    config = settings(path=path, **data).anchored(Path.cwd())
    return [
        file.origin.fault(place, record.reason, None) if isinstance(record, Bad) else record
        for file, block in read_in_order(config, list_files(config, split))
        for place, record in zip(block.places.tolist(), block.records, strict=True)
    ]


def run(config, seed=0, *, split="train", listing=None, cursor=None, epochs=1, shard=None, most=None):
    """A list of (cursor, batch)."""
    listing = listing or list_files(config, split)
    stream = run_inline(config, seed, listing, Plan(config, listing, cursor, epochs=epochs, shard=shard))
    return [(cursor, kind_of(config).collate(rows)) for cursor, rows in islice(stream, most)]


def plain(batch):
    """A batch of arrays or tensors, in a form that `==` compares."""
    return {name: array.tolist() for name, array in batch.items()}


def texts_in(batches):
    """The documents of batches made with the `bytes` tokenizer, none of them longer than a row."""
    texts = []
    for batch in batches:
        ids = batch["input_ids"][batch["attention_mask"] == 1].tolist()
        texts += b"".join(b"\xff" if id_ == 256 else bytes([id_]) for id_ in ids).split(b"\xff")[:-1]
    return [text.decode() for text in texts]
