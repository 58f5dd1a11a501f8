"""LocalCluster, shards that are started by hand, and the manual's example."""

import re
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from paceline import InputError, LocalCluster, ParamClient, ShardUnreachable
from paceline.base.address import Address
from paceline.channel.connection import Connection
from paceline.channel.frames import frame_head
from paceline.channel.handshake import authenticate_to_listener
from paceline.client.params.url import access_at, url_of
from paceline.wire.messages.calls import MAX_PAYLOAD_BYTES, AskSeat, SeatHeld
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.table_calls import ListTables, PullSparse
from tests.params.standalone.samples import NEAR
from tests.system.harness import is_running, running, wait_until
from tests.warm.starts import is_template

OWNER = """
import os, sys, paceline
cluster = paceline.LocalCluster(params=1)
client = paceline.ParamClient(cluster.url)
if not (child := os.fork()):
    try:
        client.stat()
    except paceline.InputError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
mapped = open(f"/proc/{cluster.pids[0]}/maps").read() if sys.platform == "linux" else ""
print(any(name in sys.modules for name in ("torch", "numba")) or "numba" in mapped or "torch" in mapped)
print(cluster.url, flush=True)
input()
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_cluster_is_light_and_ends_with_its_owner(ending):
    with running(
        [sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        forked, is_heavy, url = (owner.stdout.readline().strip() for _ in range(3))
        assert ("after a fork" in forked, is_heavy) == (True, "False")
        family = psutil.Process(owner.pid).children(recursive=True)
        folder = Path(re.search(r"@(.*)/redis\.sock", url)[1])
        assert (len(family), folder.exists()) == (3, True)
        if ending == "exit":
            owner.communicate("\n")
            assert owner.returncode == 0
    wait_until(lambda: not any(map(is_running, family)) and not folder.exists(), "the family to end")


def test_a_cluster_that_cannot_start_says_why(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(InputError, match=r"there is no file .*absent\.py"):
        LocalCluster(rules=[f"{tmp_path}/absent.py:Rule"])
    assert all(child in before or is_template(child) for child in psutil.Process().children())
    with pytest.raises(InputError, match="from 1 to 256"):
        LocalCluster(params=0)


def test_the_manuals_example(pytestconfig, tmp_path):
    page = (pytestconfig.rootpath / "docs/parameter-server.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", page, re.DOTALL).groups()
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == printed


def test_shards_started_by_hand(access, start_service, caplog):
    url = url_of(access)
    with closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        start_service("params", "--shard", 1, "--shards", 2, "--advertise", Address(*deaf.getsockname()))
        with pytest.raises(ShardUnreachable, match="found no whole set of shards"):
            ParamClient(url, connect_timeout=0.5)
        start_service("params", "--shard", 0, "--shards", 2)
        with ParamClient(url) as client:
            assert (client.num_servers, client.carriers) == (2, [NEAR, "Redis streams"])
            assert "using the bus" in caplog.text
            second = start_service("params", "--shard", 0, "--shards", 2, stderr=subprocess.PIPE, text=True)
            assert "change --shard or --job-id" in second.communicate()[1]
            with pytest.raises(ShardUnreachable, match=r"cannot reach shard 1 .* gives .*--advertise"):
                ParamClient(url, transport="tcp", connect_timeout=3)
            assert (second.returncode, client.stat().result()) == (2, {})
    with pytest.raises(InputError, match="another secret"):
        ParamClient(f"{url}x")


def test_mistakes_in_a_clients_settings():
    with closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"redis://:hidden@{Address(*deaf.getsockname())}"
        with pytest.raises(ShardUnreachable, match=r"Redis at 127\.0\.0\.1:\d+ does not answer"):
            ParamClient(url, connect_timeout=0.3)
        for options, cause in (
            ({"transport": "udp"}, "transport"),
            ({"retries": -1}, "retries"),
            ({"id": "a b"}, "id"),
        ):
            with pytest.raises(InputError, match=cause):
                ParamClient(url, **options)
    with pytest.raises(InputError, match="such as redis://"):
        ParamClient("localhost")


async def test_a_shard_refuses_what_no_client_would_send(cluster, name):
    access, keys = access_at(cluster.url), np.arange(50, dtype=np.uint64)
    (member,) = (
        each[9:] for each in psutil.Process(cluster.pids[0]).cmdline() if each.startswith("--member=")
    )
    async with access.bus() as bus:
        endpoint = (await bus.request(member, AskSeat(), SeatHeld)).endpoint
    with (
        ParamClient(cluster.url) as client,
        closing(await Connection.open(Address.parse(endpoint.address))) as raw,
    ):
        await client.create_sparse_table(name, dim=1)
        await authenticate_to_listener(raw, endpoint, access.secret)
        for serial, (count, cause) in enumerate(
            [(49, "take 392 bytes, not 400"), (50, "belongs to another shard")]
        ):
            pull = PullSparse(
                line=name, serial=serial, shards=2, table=name, count=count, size=400, training=True
            )
            await raw.send(pull, keys.data.cast("B"))
            assert cause in (await raw.expect(Failed)).cause
        oversized = ListTables().model_copy(update={"size": MAX_PAYLOAD_BYTES + 1})
        with raw.detach() as bare:
            bare.settimeout(60)
            bare.sendall(frame_head(oversized, oversized.size))
            assert bare.recv(1) == b""
        assert (await client.stat(name)).rows == 0
