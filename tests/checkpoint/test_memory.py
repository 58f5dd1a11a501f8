from types import SimpleNamespace

import psutil
import pytest

from paceline.checkpoint import saver
from paceline.checkpoint.available_memory import free_memory
from paceline.checkpoint.shard_file import Values

V2 = {"memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\nshmem 100\n"}
V1 = {"memory.limit_in_bytes": "1000\n", "memory.stat": "total_rss 300\ntotal_cache 600\ntotal_shmem 100\n"}
UNLIMITED = V2 | {"memory.max": "max\n"}


@pytest.mark.parametrize(
    ("own", "groups", "free"),
    [
        pytest.param(None, {}, 5000, id="no cgroups"),
        pytest.param("0::/user.slice", {"user.slice": UNLIMITED}, 5000, id="no limit"),
        pytest.param("0::/", {".": V2}, 600, id="container"),
        pytest.param("0::/job/step/task", {"job": V2, "job/step/task": UNLIMITED}, 600, id="slurm"),
        pytest.param("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", {"memory": V1}, 600, id="v1"),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, own, groups, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    files = {f"sys/fs/cgroup/{group}/{name}": each[name] for group, each in groups.items() for name in each}
    for name, text in (files | ({"proc/self/cgroup": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == free


@pytest.mark.parametrize(("free", "is_copy"), [(100, True), (5, False)])
def test_a_snapshot_is_a_copy_only_where_it_fits(monkeypatch, free, is_copy):
    monkeypatch.setattr(saver, "free_memory", lambda: free)
    weights = bytearray(b"old")
    snapshot = saver.Snapshot.of("shard", [Values("weight", "value", "uint8", 0, memoryview(weights))])
    weights[:] = b"new"
    (values,) = snapshot.state
    assert (snapshot.is_copy, bytes(values.data)) == (is_copy, b"old" if is_copy else b"new")
