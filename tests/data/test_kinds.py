"""The guarantees of order, for every source of images and tables and for a user's own."""

import gzip
import json
import shutil
from collections import Counter

import numpy as np
import openpyxl
import pyarrow.feather
import pytest
import torch

from paceline import Loader
from paceline.data.listing.list_files import list_files
from paceline.data.order.batch_cutter import RankShare
from tests.data import user_sources
from tests.data.image import samples as images
from tests.data.samples import plain, run, settings, texts_in, write, write_job
from tests.data.table import samples as tables

OWN = user_sources.__file__
ORDER = {"batch_size": 3, "buffer_size": 8}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each holds a bad record, where its format can."""
    root, rows = tmp_path_factory.mktemp("sources"), tables.table(40)
    bad_rows = [*rows[:9], {**rows[0], "clicked": None}, *rows[9:]]
    images.write_folders(root / "folder", a=25, b=9, c=4)
    write(root / "folder" / "a" / "early.jpg", b"")
    write(root / "folder" / "b" / "late.jpg", images.undecodable())
    images.write_database(root / "lsun" / "x_train_lmdb", range(100, 125))
    images.write_database(root / "lsun" / "y_train_lmdb", range(125, 140))
    folder, lsun = {"path": str(root / "folder")}, {"path": str(root / "lsun")}
    criteo = "".join("\t".join(["1", *["2"] * 13, *[f"{n:08x}"] * 26]) + "\n" for n in range(40)) + "1\t2\n"
    files = {
        name: {"path": write(root / name, data)}
        for name, data in {
            "a.csv": tables.as_csv(bad_rows),
            "a.tsv.gz": gzip.compress(tables.as_csv(bad_rows, "\t")),
            "a.jsonl": tables.as_jsonl(bad_rows),
            "a.parquet": tables.as_parquet(bad_rows),
        }.items()
    }
    texts = [f"text {number}" for number in range(40)]
    pyarrow.feather.write_feather(pyarrow.table({"text": texts}), root / "a.arrow", chunksize=4)
    ids = np.array([id_ for text in texts for id_ in [*text.encode(), 256]], np.uint16)
    ids.tofile(root / "a.bin")
    book = openpyxl.Workbook()
    for text in ["text", *texts]:
        book.active.append([text])
    book.save(root / "a.xlsx")
    short = {"max_length": 8, "tokenizer": "bytes"}
    return {
        **{name: short | {"path": str(root / name)} for name in ("a.arrow", "a.bin", "a.xlsx")},
        "zip": images.KEYS | {"path": shutil.make_archive(root / "a", "zip", root / "folder")},
        "shard": images.KEYS | {"path": images.write_shard(root / "a.tar", [0, 1] * 20)},
        "pictures in parquet": images.KEYS
        | {"path": images.write_parquet(root / "b.parquet", 40, label=[0, 1] * 20)},
        "folder": images.KEYS | folder,
        "folder, window": images.KEYS | folder | {"shuffle": "window"},
        "folder, balanced": images.KEYS | folder | {"balance_classes": True, "validation": 0.4},
        "lsun": images.KEYS | lsun,
        "image mix": images.KEYS | {"mix": [folder | {"weight": 2}, lsun | {"max_samples": 9}]},
        **{name: tables.KEYS | file for name, file in files.items()},
        "criteo": {"kind": "table", "file_type": "criteo", "path": write(root / "day_0", criteo.encode())},
        "libsvm": {"kind": "table", "path": write(root / "a.svm", b"1 2\n" + tables.as_libsvm(rows))},
        "table mix": tables.KEYS | {"mix": [files["a.csv"], files["a.parquet"] | {"max_samples": 9}]},
        "own, indexed": {"path": f"{OWN}:Squares", "source_options": {"bad": 3}, "max_length": 12},
        "own, in parts": {"path": f"{OWN}:Streams", "max_length": 8},
        "own, images": images.KEYS
        | {"path": f"{OWN}:Pictures", "source_options": {"folder": folder["path"]}},
        "own mix": {"mix": [{"path": f"{OWN}:Streams"}, {"path": f"{OWN}:Squares"}], "max_length": 24},
    }


ONCE_AN_EPOCH = [
    *("folder", "folder, window", "lsun", "a.csv", "a.tsv.gz", "a.jsonl", "a.parquet", "criteo", "libsvm"),
    *("own, indexed", "own, in parts", "own, images"),
    *("a.arrow", "a.bin", "a.xlsx", "zip", "shard", "pictures in parquet"),
]


def comparable(found):
    return [(cursor, plain(batch)) for cursor, batch in found]


def records_in(found):
    batches = [batch for _, batch in found]
    if "images" in batches[0]:
        return images.numbers_in(batches)
    if "input_ids" in batches[0]:
        return texts_in(batches)
    return [str(row) for batch in batches for row in zip(batch["keys"], tables.bags_in(batch), strict=True)]


@pytest.mark.parametrize("name", [*ONCE_AN_EPOCH, "folder, balanced", "image mix", "table mix", "own mix"])
def test_every_position_restores_to_the_unbroken_sequence(sources, name):
    config = settings(**sources[name], **ORDER)
    listing = list_files(config, "train")
    whole = comparable(run(config, listing=listing, epochs=2))
    assert len(whole) > 12
    for position, (cursor, _) in enumerate(whole, 1):
        # Cursors are compared too, so by induction the rest of the sequence follows from a few batches.
        rest = run(config, listing=listing, cursor=json.loads(json.dumps(cursor)), epochs=2, most=4)
        assert comparable(rest) == whole[position : position + 4]


@pytest.mark.parametrize("name", ONCE_AN_EPOCH)
def test_ranks_share_an_epoch_evenly(sources, name):
    config = settings(**sources[name], **ORDER)
    whole = Counter(records_in(run(config)))
    ranks = [run(config, shard=RankShare(rank, 2)) for rank in range(2)]
    assert len(whole) >= 38 and set(whole.values()) == {1}
    assert len(ranks[0]) == len(ranks[1])
    assert Counter(records_in(ranks[0] + ranks[1])) == whole


@pytest.mark.parametrize("name", ["image mix", "table mix", "own mix"])
def test_workers_and_services_give_the_batches_of_the_calling_thread(
    sources, name, tmp_path, access, start_service
):
    job = write_job(tmp_path, 5, **sources[name], **ORDER)
    for service in ("loader", "tokenizer"):
        start_service(service, job)
    inline = Loader.from_job(job)
    expected = [plain(batch) for _ in range(2) for batch in inline]
    for other in (
        Loader.from_job(job, workers=2),
        Loader.connect(access.redis_url, job, job_id=access.job_id),
    ):
        with other:
            assert [plain(batch) for _ in range(2) for batch in other] == expected
            assert other.state_dict().items() <= inline.state_dict().items()


def test_a_table_batch_goes_straight_into_an_embedding_bag(sources):
    batch = Loader(**sources["a.csv"], batch_size=16).get_batch()
    keys, offsets = batch["bag_keys"].unique(return_inverse=True), batch["bag_offsets"]
    pooled = torch.nn.functional.embedding_bag(
        keys[1],
        torch.eye(len(keys[0])),
        offsets.flatten(),
        mode="sum",
        per_sample_weights=batch["bag_weights"],
    ).view(*offsets.shape, -1)
    found = [[keys[0][bag == 1].tolist() for bag in row] for row in pooled]
    assert found == [list(map(sorted, row)) for row in tables.bags_in(batch)]
