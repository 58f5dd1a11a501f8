"""One rank of several, which decodes only the pictures of its own batches."""

import pytest

from paceline import Loader
from paceline.base.errors import InputError
from paceline.data.image import encoder
from paceline.data.order.batch_cutter import RankShare
from tests.data.image.samples import KEYS, undecodable, write_folders
from tests.data.samples import plain, run, settings, write


@pytest.fixture
def data(tmp_path):
    write_folders(tmp_path, a=20, b=21)
    write(tmp_path / "a" / "early.jpg", b"")
    write(tmp_path / "a" / "late.jpg", undecodable())
    return {"path": tmp_path, "batch_size": 4, "buffer_size": 10, **KEYS}


def ranks(count, **options):
    return [Loader(shard_rank=rank, num_shards=count, **options) for rank in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_get_the_plain_pipelines_batches_and_one_reports_what_fails_in_decoding(data, workers):
    loaders = ranks(3, workers=workers, **data)
    for rank, loader in enumerate(loaders):
        expected = run(settings(**data), epochs=2, shard=RankShare(rank, 3))
        with loader:
            assert list(map(plain, [*loader, *loader])) == [plain(batch) for _, batch in expected]
    reports = sorted((loader.report() for loader in loaders), key=lambda report: report["skipped_records"])
    assert [(report["records"], report["skipped_records"]) for report in reports] == [
        (43, 1),
        (43, 1),
        (43, 2),
    ]
    assert reports[2]["bad_records"][1]["reason"].startswith("a/late.jpg: ")
    assert loaders[0].state_dict() == loaders[1].state_dict() == loaders[2].state_dict()


def test_each_picture_is_decoded_by_one_rank(data, monkeypatch):
    decoded, decode = [], encoder.crop_picture
    monkeypatch.setattr(encoder, "crop_picture", lambda *args: decoded.append(args[0]) or decode(*args))
    for loader in ranks(3, **data):
        list(loader)
    assert len(decoded) == len(set(decoded)) == 42


def test_going_back_counts_no_picture_twice(data):
    for loader in ranks(2, **data):
        start = loader.state_dict()
        list(loader)
        report = loader.report()
        loader.load_state_dict(start)
        list(loader)
        loader.set_epoch(0)
        list(loader)
        loader.set_epoch(5)
        assert loader.report() == report


@pytest.mark.parametrize("picture", [b"", undecodable()], ids=["found in reading", "found in decoding"])
def test_threads_stop_at_the_same_batch_as_no_threads(tmp_path, picture):
    write_folders(tmp_path, a=30)
    write(tmp_path / "a" / "z.jpg", picture)
    options = {"batch_size": 4, "buffer_size": 8, "shuffle": False, "on_bad_record": "stop", **KEYS}
    given = {0: [], 2: []}
    for workers, batches in given.items():
        with pytest.raises(InputError, match=r"bad record in .*a/z\.jpg"):
            batches.extend(
                map(plain, Loader(tmp_path, workers=workers, shard_rank=1, num_shards=2, **options))
            )
    assert given[0] == given[2] != []
