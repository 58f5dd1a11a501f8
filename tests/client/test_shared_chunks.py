"""Ranks on one machine divide the making of chunks, and each gets the batches that it would alone."""

import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from paceline import InputError, Loader
from paceline.client.loader import shared_chunks
from paceline.data.order.batch_cutter import RankShare
from paceline.data.order.lanes import Lanes
from tests.data.samples import as_jsonl, documents, plain, run, settings, write
from tests.system.harness import running

KEYS = {"max_length": 4096, "batch_size": 8, "buffer_size": 2000}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """It has four lanes."""
    return write(tmp_path_factory.mktemp("ranks") / "a.jsonl", as_jsonl(documents(20_000, words=40)))


@pytest.fixture
def reads(monkeypatch):
    """How often this process has read each chunk."""
    counts, read = Counter(), Lanes.read

    def counted(lanes, epoch, lane, state):
        counts[epoch, lane, state.get("chunks", 0)] += 1
        return read(lanes, epoch, lane, state)

    monkeypatch.setattr(Lanes, "read", counted)
    return counts


def ids(batches):
    return [plain(batch)["input_ids"] for batch in batches]


def alone(path, rank, ranks, seed=0):
    return ids(batch for _, batch in run(settings(path=path, **KEYS), seed, shard=RankShare(rank, ranks)))


@pytest.mark.parametrize("ranks", [3, 6])
def test_each_chunk_is_made_once(path, reads, ranks):
    with ExitStack() as stack:
        loaders = [
            stack.enter_context(Loader(path, shard_rank=at, num_shards=ranks, **KEYS)) for at in range(ranks)
        ]
        steps = list(zip(*loaders, strict=True))
    assert len({lane for _, lane, _ in reads}) == 4 and set(reads.values()) == {1}
    for rank in (0, ranks - 1):
        assert ids(step[rank] for step in steps) == alone(path, rank, ranks)


def test_a_rank_goes_on_when_another_leaves_and_takes_nothing_from_other_settings(path):
    with (
        Loader(path, shard_rank=0, num_shards=2, **KEYS) as staying,
        Loader(path, shard_rank=1, num_shards=2, **KEYS) as leaving,
        Loader(path, shard_rank=1, num_shards=2, seed=1, **KEYS) as other,
    ):
        assert ids([other.get_batch(), leaving.get_batch()]) == [
            alone(path, 1, 2, seed)[0] for seed in (1, 0)
        ]
        first = [staying.get_batch() for _ in range(30)]
        leaving.close()
        assert ids([*first, *staying]) == alone(path, 0, 2)


def test_workers_serve_other_ranks_and_a_frozen_one_is_waited_for_once(path, reads, monkeypatch, caplog):
    script = (
        f"import paceline; l = paceline.Loader({path!r}, shard_rank=1, num_shards=2, workers=1, **{KEYS})"
    )
    command = [sys.executable, "-c", f"{script}; l.get_batch(); print(flush=True); input()"]
    with running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with Loader(path, shard_rank=0, num_shards=2, **KEYS) as loader:
            batches = ids(loader)
        assert {lane for _, lane, _ in reads} == {0, 2}
        (worker,) = psutil.Process(other.pid).children()
        worker.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(shared_chunks, "_PATIENCE_SECONDS", 0.2)
        try:
            with Loader(path, shard_rank=0, num_shards=2, **KEYS) as loader:
                assert ids(loader) == batches == alone(path, 0, 2)
        finally:
            worker.kill()
    assert caplog.text.count("making it here") == 1


def test_every_rank_raises_a_chunks_error(tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"input_ids": [1, 2]}\n' * 20_000 + b'{"input_ids": [999]}\n')
    keys = {"tokenizer": "bytes", "num_shards": 2, "shuffle": False, "buffer_size": 5000}
    with Loader(path, shard_rank=0, **keys) as serving, Loader(path, shard_rank=1, **keys) as asking:
        serving.get_batch()
        for loader in (asking, serving):
            with pytest.raises(InputError, match="the id 999"):
                list(loader)
