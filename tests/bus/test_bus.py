import asyncio
import shutil

import pytest

from paceline.base.errors import InputError
from paceline.bus import keys
from paceline.bus.bus import Bus, Envelope
from paceline.launch.redis_server import PrivateRedis, private_folder
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.members import Notice, Stop
from tests.private_redis import running_redis


async def test_a_request_is_repeated_until_it_is_answered(bus):
    asking = asyncio.create_task(bus.request("server", Stop(), Notice, resend=0.01))
    inbox = bus.consume("server")
    _lost, heard = await anext(inbox), await anext(inbox)
    await bus.reply(heard, Notice(text="here"))
    assert await asking == Notice(text="here")


async def test_a_failure_is_raised_by_the_asker(bus):
    asking = asyncio.create_task(bus.request("server", Stop(), Notice))
    await bus.reply(await anext(bus.consume("server")), Failed.of(InputError("no such file")))
    with pytest.raises(InputError, match="no such file"):
        await asking


async def test_consumed_messages_are_deleted_and_every_key_expires(bus):
    inbox = bus.consume("inbox")
    for text in "ab":
        await bus.send("inbox", Notice(text=text))
        assert (await anext(inbox)).message.text == text
    assert [delivery.message.text for delivery in await bus.history("inbox")] == ["b"]
    assert await bus.connection.redis.ttl(bus.key("inbox")) > 0


async def test_a_reply_to_a_key_that_is_no_stream_is_refused(bus):
    await bus.identity()
    await bus.reply(Envelope(Stop(), reply_to=keys.BUS_ID), Stop())
    assert bus.refused == 1


async def test_jobs_do_not_meet(bus, access):
    async with Bus(access.redis_url, f"{access.job_id}2") as other:
        await other.send("inbox", Stop())
        assert await bus.history("inbox") == []
        await bus.sweep()
        assert len(await other.history("inbox")) == 1
    with pytest.raises(InputError, match="job id"):
        Bus(access.redis_url, "*")


async def test_calls_wait_for_a_redis_that_comes_back_empty():
    redis = PrivateRedis(folder := private_folder())
    async with Bus(redis.url, "job") as bus:
        with running_redis(redis):
            before = await bus.identity()
            assert await bus.identity() == before
            receiving = asyncio.ensure_future(anext(bus.consume("inbox")))
        sending = asyncio.create_task(bus.send("inbox", Stop()))
        assert not (await asyncio.wait([sending, receiving], timeout=0.2))[0]
        with running_redis(redis):
            assert (await receiving).message == Stop()
            assert await bus.identity() != before
    shutil.rmtree(folder)


async def test_a_wrong_password_is_named_without_showing_it(access):
    async with Bus(access.redis_url.replace("://:", "://:wrong"), "job") as bus:
        with pytest.raises(InputError, match="refused us") as raised:
            await bus.identity()
    assert "wrong" not in str(raised.value).replace("WRONGPASS", "")


async def test_an_idle_connection_that_the_server_closed_is_no_outage(bus, access, caplog):
    (own,) = await bus.connection.run(("CLIENT", "ID"))
    assert await bus.connection.run(("CLIENT", "ID")) == [own]
    async with access.bus() as other:
        await other.connection.run(("CLIENT", "KILL", "ID", own))
        await other.connection.run(("PING",))
    assert await bus.connection.run(("CLIENT", "ID")) != [own]
    assert "waiting for Redis" not in caplog.text
