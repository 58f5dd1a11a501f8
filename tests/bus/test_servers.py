"""Redis as operators run it."""

import asyncio
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import redis

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.bus import leader_lease as lease
from paceline.bus.bus import Bus
from paceline.bus.queue import WorkQueue
from paceline.bus.server_info import ServerInfo
from paceline.bus.url import RedisUrl
from paceline.wire.messages.members import Stop
from tests.bus.servers import ACL_RULES, PRIMARY, Servers, write_certificates
from tests.system.harness import wait_until


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as servers:
        yield servers


async def refusal(url):
    with pytest.raises(InputError) as raised:
        async with Bus(url, "job") as bus:
            await lease.take(bus, "me")
    return str(raised.value)


async def test_an_acl_user_over_tls(tmp_path, pytestconfig):
    assert ACL_RULES in (pytestconfig.rootpath / "docs/operations.md").read_text()
    with Servers(tmp_path, tls=True) as servers:
        url = servers.url(server := servers.start())
        async with Bus(url, "job") as bus:
            await (queue := WorkQueue(bus, "work", 1)).put(Stop())
            async with queue.take("me") as delivery:
                assert delivery.message == Stop()
            await bus.sweep()
        assert not server.admin.keys()

        other = write_certificates(tmp_path / "other")
        assert "is not trusted" in await refusal(url.replace(str(servers.certificates), str(other)))
        assert "Hostname mismatch" in await refusal(url.replace("127.0.0.1", "localhost"))
        assert "refused us" in await refusal(url.replace("paceline:", "paceline:x"))
        server.admin.execute_command("ACL", "SETUSER", "paceline", "-set")
        assert "refused us" in await refusal(url)


async def test_an_eviction_policy_is_refused_where_it_could_strike(servers, caplog):
    url = servers.url(server := servers.start("maxmemory-policy volatile-lru"))
    async with Bus(url, "job") as running:
        await running.identity()
        assert "volatile-lru, which is safe only while" in caplog.text
        server.admin.config_set("maxmemory", "1gb")
        assert "maxmemory-policy noeviction" in await refusal(url)
        await running.identity()


async def test_a_user_without_info_is_told_what_was_not_checked(servers, caplog):
    server = servers.start()
    server.admin.execute_command("ACL", "SETUSER", "paceline", "-info")
    async with Bus(servers.url(server), "job") as bus:
        assert await bus.identity() == await bus.identity()
        assert (await bus.connection.server()).version in server.admin.info().values()
    assert "hides its eviction policy" in caplog.text


def test_versions():
    old = ServerInfo.from_info({"redis_version": "6.2.14", "maxmemory_policy": "noeviction"})
    assert "too old: version 6.2.14" in old.refusal
    assert not replace(old, version="7.0.0").refusal and not replace(old, version="10.1.0").refusal


async def test_a_replica_is_waited_for_and_its_copy_is_not_taken_for_the_whole_state(servers, caplog):
    primary = servers.start("repl-diskless-sync-delay 0")
    replica = servers.start(f"replicaof 127.0.0.1 {primary.port}")
    async with Bus(servers.url(primary), "job") as first, Bus(servers.url(replica), "job") as second:
        before = await first.identity()
        asking = asyncio.create_task(second.identity())
        while "read only replica" not in caplog.text or not replica.admin.info("keyspace"):
            assert not (await asyncio.wait([asking], timeout=0.01))[0]
        replica.admin.replicaof("no", "one")
        assert await asking != before


async def test_a_frozen_primary_and_a_frozen_sentinel_are_passed_over(servers, caplog):
    primary, replica, sentinels = servers.start_with_sentinels()
    url = servers.sentinel_url(sentinels)
    assert "knows no primary 'other'" in await refusal(url.replace(f"/{PRIMARY}?", "/other?"))
    assert "sentinel_password" in await refusal(url.replace("sentinel_password=", "sentinel_password=x"))
    assert "is a sentinel" in await refusal(
        f"redis://:{servers.admin_password}@127.0.0.1:{sentinels[0].port}"
    )
    async with Bus(url, "job") as bus:
        before = await bus.identity()
        receiving = asyncio.ensure_future(anext(bus.consume("inbox")))
        for frozen in (primary, sentinels[0]):
            frozen.process.send_signal(signal.SIGSTOP)
        await bus.send("inbox", Stop())
        assert (await receiving).message == Stop()
        assert await bus.identity() != before
    assert f"failed over from 127.0.0.1:{primary.port} to 127.0.0.1:{replica.port}" in caplog.text


async def test_sentinels_that_are_away_are_waited_for_and_untrusted_ones_are_refused(tmp_path):
    with Servers(tmp_path, tls=True) as servers:
        *_, (sentinel,) = servers.start_with_sentinels(count=1)
        url = servers.sentinel_url([sentinel])
        other = write_certificates(tmp_path / "other")
        assert "is not trusted" in await refusal(url.replace(str(servers.certificates), str(other)))
        sentinel.process.send_signal(signal.SIGSTOP)
        async with Bus(url, "job") as bus:
            taking = asyncio.create_task(lease.take(bus, "me"))
            while not bus.connection.outage:
                assert not (await asyncio.wait([taking], timeout=0.01))[0]
            assert bus.connection.outage.endswith(f"(127.0.0.1:{sentinel.port}: no answer)")
            sentinel.process.send_signal(signal.SIGCONT)
            assert await taking == "me"


def test_urls():
    url = RedisUrl.parse(
        "rediss+sentinel://me:a%40b@one,[::1]:7/jobs/2?sentinel_password=s&ssl_cert_reqs=none"
    )
    assert (url.hosts, url.primary) == ((Address("one", 26379), Address("::1", 7)), "jobs")
    assert url.address == "one,[::1]:7/jobs"
    assert url.settings.items() >= {"username": "me", "password": "a@b", "db": 2}.items()
    assert url.sentinel_settings == {"username": None, "password": "s", "ssl_cert_reqs": "none"}
    unix = RedisUrl.parse("unix://:secret@/run/a%20b.sock")
    assert (unix.hosts, unix.settings["path"]) == ((), "/run/a b.sock")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("hunter2@host:6379", "must start with"),
        ("redis://me:hunter2", "USER:PASSWORD@HOST"),
        ("redis://me:hunter2/x@host", "percent-encoded"),
        ("redis://hunter2:1?x@host", "percent-encoded"),
        ("redis://hunter2:1#x@host", "percent-encoded"),
        ("redis://:hunter2@host/first", "PORT/DB"),
        ("redis://host?pasword=hunter2", "Did you mean 'password'"),
        ("redis://:hunter2@host?ssl_ca_certs=ca.crt", "rediss://"),
        ("rediss://:hunter2@host?ssl_ca_certs=/no/such.crt", "cannot use ssl_ca_certs=/no/such.crt"),
        ("redis+sentinel://:hunter2@host", "name the primary"),
    ],
)
def test_a_wrong_url_is_explained_and_never_shown(url, advice):
    with pytest.raises(InputError, match=advice) as raised:
        RedisUrl.parse(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("state", ["MISCONF", "BUSY", "CLUSTERDOWN"])
async def test_a_passing_refusal_is_waited_out(servers, state):
    clustered = ["cluster-enabled yes"] * (state == "CLUSTERDOWN")
    server = servers.start("busy-reply-threshold 10", *clustered)
    admin = server.admin
    async with Bus(servers.url(server), "job") as bus:
        if state == "MISCONF":
            Path(admin.config_get("dir")["dir"], "dump.rdb").mkdir()
            admin.config_set("save", "3600 1")
            admin.bgsave()
            wait_until(lambda: admin.info()["rdb_last_bgsave_status"] == "err", "the failed save")
            mend = partial(admin.config_set, "save", "")
        elif state == "BUSY":
            looping = admin.connection_pool.get_connection()
            admin.ping()
            looping.send_command("EVAL", "while true do end", 0)
            mend = admin.script_kill
        else:
            mend = partial(admin.execute_command, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: state in refusal_of_a_write(admin), state)
        taking = asyncio.create_task(lease.take(bus, "me"))
        assert not (await asyncio.wait([taking], timeout=0.5))[0]
        mend()
        await taking
        assert await lease.holder(bus) == "me"


def refusal_of_a_write(client):
    try:
        client.set("probe", 1)
    except redis.RedisError as error:
        return f"{type(error).__name__} {error}".upper()
    return ""
