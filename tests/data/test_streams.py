"""Endless data through `Loader`: a real Redis stream, a folder, and the manual's source for Kafka."""

import json
import re
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis

from paceline import InputError, JobError, Loader

COLUMNS = {"kind": "table", "numeric": ["n"], "numeric_transform": "none", "batch_size": 4}


def numbers(loader, batches):
    return [int(each) for _ in range(batches) for each in loader.get_batch()["numeric"]]


def resumed(loader, **settings):
    (other := Loader(**settings)).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return other


@pytest.fixture
def stream(redis_url):
    client, name = redis.Redis.from_url(redis_url), secrets.token_hex(4)

    def add(wanted):
        for number in wanted:
            client.xadd(name, {"n": number})

    yield SimpleNamespace(
        client=client, name=name, add=add, settings=COLUMNS | {"stream": name, "stream_url": redis_url}
    )
    client.delete(name)


def test_a_resume_needs_nothing_before_its_place_and_says_what_is_gone_after_it(stream):
    stream.add(range(20))
    loader = Loader(**stream.settings)
    assert numbers(loader, 2) == list(range(8))
    stream.client.xtrim(stream.name, 12, approximate=False)
    assert numbers(resumed(loader, **stream.settings), 3) == list(range(8, 20))
    stream.client.xtrim(stream.name, 7, approximate=False)
    with pytest.raises(JobError, match=r"trimmed past .* 5 entries"):
        numbers(resumed(loader, **stream.settings), 1)
    stream.client.delete(stream.name)
    with pytest.raises(JobError, match="has read 8; it was deleted"):
        numbers(resumed(loader, **stream.settings), 1)


def test_ranks_share_a_stream_from_its_newest_entry(stream):
    stream.add([99] * 3)
    ranks = [
        Loader(**stream.settings, stream_start="newest", shard_rank=rank, num_shards=2) for rank in (0, 1)
    ]
    stream.add(range(16))
    assert [numbers(each, 2) for each in ranks] == [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]


def test_an_entry_that_lacks_a_column_is_bad(stream):
    stream.add(range(3))
    stream.client.xadd(stream.name, {"N": 3})
    assert numbers(loader := Loader(**stream.settings), 1) == [0, 1, 2]
    assert "has no column 'n'" in loader.report()["bad_records"][0]["reason"]


def test_a_folder_is_followed(tmp_path):
    def arrive(name, wanted):
        (tmp_path / name).write_text("n\n" + "".join(f"{each}\n" for each in wanted))

    loader = Loader(**(settings := COLUMNS | {"path": str(tmp_path), "follow": True}))
    for name, wanted in {"1.csv": range(6), "2.csv": [], "3.csv.tmp": [99], "4.csv": range(6, 12)}.items():
        arrive(name, wanted)
    assert numbers(loader, 2) == list(range(8))
    (tmp_path / "1.csv").unlink()
    arrive("5.csv", range(12, 16))
    loader = resumed(loader, **settings)
    assert numbers(loader, 2) == list(range(8, 16))
    arrive("0.csv", [99])
    (tmp_path / "2.csv").unlink()
    with pytest.raises(JobError, match=r"1 files .* sort before 5\.csv"):
        numbers(loader, 1)


@pytest.mark.parametrize("files", [4, 300])
def test_deleting_old_files_between_launches_hides_no_late_one(tmp_path, files):
    for number in range(files):
        (tmp_path / f"{number:03}.csv").write_text(f"n\n{number}\n")
    loader = Loader(**(settings := COLUMNS | {"path": str(tmp_path), "follow": True, "stream_delay": 60}))
    assert numbers(loader, files // 4) == list(range(files))
    (tmp_path / "000.csv").unlink()
    (tmp_path / "999.csv").write_text("n\n1\n2\n3\n4\n")
    assert numbers(resumed(loader, **settings), 1) == [1, 2, 3, 4]
    (tmp_path / f"{files - 3:03}b.csv").write_text("n\n99\n")
    with pytest.raises(JobError, match=r"1 files .* came after it"):
        numbers(resumed(loader, **settings), 1)


def test_the_manuals_source_for_kafka(tmp_path, monkeypatch):
    sought = []

    class Consumer(SimpleNamespace):
        def assign(self, partitions):
            pass

        def seek(self, partition, offset):
            sought.append(offset)

        def poll(self, timeout_ms, max_records):
            offsets = range(sought[-1], sought[-1] + min(max_records, 3))
            return {
                ("t", 0): [
                    SimpleNamespace(offset=at, value=json.dumps({"n": at}), timestamp=1) for at in offsets
                ]
            }

    monkeypatch.setitem(
        sys.modules, "kafka", SimpleNamespace(KafkaConsumer=Consumer, TopicPartition=lambda *both: both)
    )
    page = (Path(__file__).parents[2] / "docs/streams.md").read_text()
    (tmp_path / "own.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    settings = COLUMNS | {
        "path": f"{tmp_path}/own.py:Kafka",
        "follow": True,
        "source_options": {"topic": "t", "servers": ""},
    }
    assert numbers(loader := Loader(**settings), 2) == list(range(8))
    sought.clear()
    assert numbers(resumed(loader, **settings), 1) == [8, 9, 10, 11]
    assert min(sought) == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stream": "s"}, "set data.stream_url or PACELINE_REDIS_URL"),
        ({"stream": "s", "path": "a"}, "path does not go with stream"),
        ({"stream": "s", "validation": 0.1}, "no share of endless data"),
        ({"path": "absent", "follow": True}, "there is no folder"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(InputError, match=message):
        Loader(**COLUMNS, **settings)
