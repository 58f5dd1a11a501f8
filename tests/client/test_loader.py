import gc
import json
import os
import subprocess
import sys
from contextlib import suppress
from itertools import islice

import psutil
import pytest
import torch

from paceline import InputError, JobError, Loader
from paceline.checkpoint.run_folder import Pins, RunFolder
from paceline.config.load import load_job
from paceline.data import counting
from paceline.data.listing.list_files import list_files
from paceline.wire.messages.model import Described, ModelIdentity
from tests.data.samples import as_jsonl, as_parquet, as_text, documents, plain, texts_in, write, write_job
from tests.system.harness import wait_until

TEXTS = documents(300)
KEYS = {"max_length": 200, "batch_size": 4, "buffer_size": 40}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.jsonl", as_jsonl(TEXTS) + b"bad\n")


def epoch(loader, count=None):
    return [plain(batch) for batch in islice(loader, count)]


@pytest.fixture
def workers_alive():
    """Lists the test's own. Earlier tests may have left workers, and zombies, which have no command line."""

    def is_worker(child):
        with suppress(psutil.NoSuchProcess):
            return "paceline.client.loader.worker" in child.cmdline()

    before = psutil.Process().children()
    return lambda: [each for each in psutil.Process().children() if each not in before and is_worker(each)]


def test_iterating_gives_one_epoch_and_get_batch_goes_on(path):
    loader, other = Loader(path, **KEYS), Loader(path, **KEYS)
    first, second = list(loader), list(loader)
    assert sorted(texts_in(first)) == sorted(texts_in(second)) == sorted(TEXTS)
    assert {(name, t.dtype, t.shape) for name, t in first[0].items()} == {
        (name, torch.int64, (4, 200)) for name in ("input_ids", "attention_mask", "position_ids", "labels")
    }
    assert [plain(other.get_batch()) for _ in first + second] == epoch(first + second)
    assert (loader.epoch, loader.size(), loader.report()["skipped_records"]) == (2, 300, 1)
    other.set_epoch(0)
    assert epoch(other) == epoch(first)


def test_a_state_restores_at_every_position_and_again(path):
    loader = Loader(path, **KEYS)
    first, second = epoch(loader), epoch(loader)
    loader = Loader(path, **KEYS)
    for position in range(len(first) + 1):
        state = json.loads(json.dumps(loader.state_dict()))
        loader, rest = Loader(path, **KEYS), Loader(path, **KEYS)
        loader.load_state_dict(state)
        rest.load_state_dict(state)
        assert (epoch(rest), epoch(rest, 1)) == (first[position:], second[:1])
        assert epoch(loader, 1) == first[position : position + 1]
    assert len(json.dumps(state)) < 2000
    rest.load_state_dict(loader.state_dict())
    assert epoch(rest) == second


def test_a_state_is_refused_under_other_settings_or_data_but_not_another_batch_size(path, tmp_path):
    loader = Loader(path, **KEYS)
    before = texts_in(islice(loader, 3))
    state = loader.state_dict()
    moved = Loader(
        write(tmp_path / "moved.jsonl", (tmp_path / "a.jsonl").read_bytes()), **{**KEYS, "batch_size": 7}
    )
    moved.load_state_dict(state)
    assert sorted(before + texts_in(moved)) == sorted(TEXTS)
    with pytest.raises(InputError, match="seed was 0 and is 1"):
        Loader(path, seed=1, **KEYS).load_state_dict(state)
    with pytest.raises(InputError, match="saved for other data"):
        Loader(write(tmp_path / "a.jsonl", as_jsonl(TEXTS)), **KEYS).load_state_dict(state)


@pytest.mark.parametrize("workers", [2, 3])
def test_workers_give_the_same_batches_and_end_with_their_loader(tmp_path, workers_alive, workers):
    path = write(tmp_path / "a.txt", as_text(documents(500, words=1100)))
    inline, loader = Loader(path, batch_size=64), Loader(path, batch_size=64, workers=workers)
    assert len(loader.state_dict()["cursor"]["lanes"]) == 2
    inline.get_batch()
    loader.load_state_dict(inline.state_dict())
    for _ in range(2):
        assert all(torch.equal(a["labels"], b["labels"]) for a, b in zip(inline, loader, strict=True))
    assert (loader.state_dict(), len(workers_alive())) == (inline.state_dict(), workers)
    del loader
    gc.collect()
    assert workers_alive() == []


def test_a_dead_worker_raises_and_loses_no_batch(path, workers_alive):
    expected = epoch(Loader(path, **KEYS))
    with Loader(path, workers=1, **KEYS) as loader:
        seen = epoch(loader, 2)
        workers_alive()[0].kill()
        with pytest.raises(JobError, match=r"worker .* was killed by signal 9"):
            while True:
                seen.append(plain(loader.get_batch()))
        assert seen + epoch(loader) == expected


def test_a_workers_error_reaches_the_loop(path, tmp_path):
    loader = Loader(path, workers=1, **KEYS)
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(InputError, match=r"cannot read .*a\.jsonl"):
        loader.get_batch()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataloaders_workers_share_the_epoch_in_order(path):
    keys = {**KEYS, "tokenizer": "openai-community/gpt2", "max_length": 64}
    expected = epoch(Loader(path, **keys))
    wrapped = torch.utils.data.DataLoader(Loader(path, **keys), batch_size=None, num_workers=2, timeout=60)
    assert epoch(wrapped) == expected


def test_ranks_come_from_torch_distributed(path, tmp_path):
    script = (
        "import sys, torch.distributed as d, paceline;"
        f"d.init_process_group('gloo', 'file://{tmp_path}/store', rank=int(sys.argv[1]), world_size=2);"
        f"print([batch['labels'].tolist() for batch in paceline.Loader({path!r}, **{KEYS})]); d.barrier()"
    )
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, rank], stdout=subprocess.PIPE, env=loopback)
        for rank in "01"
    ]
    for rank, output in enumerate([process.communicate()[0] for process in ranks]):
        expected = epoch(Loader(path, shard_rank=rank, num_shards=2, **KEYS))
        assert json.loads(output.splitlines()[-1]) == [batch["labels"] for batch in expected]
    with pytest.raises(InputError, match="below num_shards"):
        Loader(path, shard_rank=2, num_shards=2)


def test_size_uses_metadata_for_large_data_or_says_that_it_cannot_know(path, tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_QUICK_LOCAL", 10)
    assert Loader(write(tmp_path / "a.parquet", as_parquet(TEXTS))).size() == 300
    assert Loader(path, max_samples=20).size() == 20
    with pytest.raises(InputError, match="number of records is unknown"):
        Loader(path).size()


def test_from_job_gives_the_jobs_batches(path, tmp_path):
    job = write_job(tmp_path, 5, path="a.jsonl", validation=0.2, **KEYS)
    with pytest.raises(InputError, match=r"split should be .* not 'valid'"):
        Loader.from_job(job, split="valid")
    for split in ("train", "validation"):
        assert epoch(Loader.from_job(job, split=split)) == epoch(
            Loader(path, seed=5, validation=0.2, split=split, **KEYS)
        )


def test_from_job_keeps_to_the_files_that_its_run_pinned(path, tmp_path):
    job_file = write_job(tmp_path, path="*.jsonl", **KEYS)
    job = load_job(job_file)
    identity = ModelIdentity(settings="", sources={}, tensors="")
    model = Described(identity=identity, tensors=(), default_optimizer={})
    RunFolder(job.out).pin(job, Pins(listings={"train": list_files(job.data, "train")}, model=model))
    write(tmp_path / "new.jsonl", as_jsonl(["new"]))
    assert sorted(texts_in(Loader.from_job(job_file))) == sorted(TEXTS)
    assert texts_in(Loader.from_job(job_file, "data.path=new.jsonl")) == ["new"]


def test_reading_holds_no_file_open_and_notices_a_file_that_is_cut(tmp_path):
    loader = Loader(write(tmp_path / "b.jsonl", as_jsonl(TEXTS * 20)), **KEYS)
    loader.get_batch()
    assert not [each for each in psutil.Process().open_files() if each.path.startswith(str(tmp_path))]
    write(tmp_path / "b.jsonl", as_jsonl(TEXTS))
    with pytest.raises(InputError, match=r"b\.jsonl changed while in use"):
        list(loader)


def test_connect_gives_the_same_batches_from_services_even_if_redis_loses_them(
    path, tmp_path, access, start_service
):
    from redis import Redis

    job = write_job(tmp_path, 5, path="a.jsonl", **KEYS)
    services = [start_service(name, job) for name in ("loader", "tokenizer")]
    local = Loader.from_job(job, shard_rank=1, num_shards=2)
    with pytest.raises(InputError, match=r"other \[data\] settings"):
        Loader.connect(
            access.redis_url, write_job(tmp_path, 6, "other.toml", path="a.jsonl"), job_id=access.job_id
        )
    with Redis.from_url(access.redis_url) as redis:
        pattern = f"*{access.job_id}*guest:*"
        with Loader.connect(
            access.redis_url, job, job_id=access.job_id, shard_rank=1, num_shards=2
        ) as remote:
            assert epoch(remote) == epoch(local)
            redis.delete(*wait_until(lambda: redis.keys(f"{pattern}rows*"), "rows that were read ahead"))
            assert [epoch(remote), epoch(remote)] == [epoch(local), epoch(local)]
            assert remote.state_dict() == local.state_dict()
        assert redis.keys(pattern) == []
    assert [service.poll() for service in services] == [None, None]
