"""The coordinator alone with Redis. The test plays the members that it waits for."""

import asyncio
import json
import subprocess
from urllib.request import urlopen

from paceline.bus import keys
from paceline.bus.heartbeats import HeartbeatSender
from paceline.wire.messages.data import Survey
from paceline.wire.messages.members import Finish, Heartbeat, Notice, Stop
from tests.system.harness import write_job


async def first_of(kind, deliveries):
    return await anext(
        delivery.message async for delivery in deliveries if isinstance(delivery.message, kind)
    )


async def test_it_says_what_it_waits_for_asks_a_loader_and_stops_when_told(tmp_path, bus, start_service):
    flags = ("--member", "leader", "--listen", "127.0.0.1:0")
    process = start_service("coordinator", write_job(tmp_path), *flags, stderr=subprocess.DEVNULL)
    notice = await first_of(Notice, bus.follow(keys.EVENTS))
    assert notice.text == "waiting for the loader service"
    address = (await first_of(Heartbeat, bus.follow(keys.MEMBERS))).address
    assert json.load(urlopen(f"{address}/healthz"))["member"] == "leader"

    loader = HeartbeatSender(bus, "loader", "by-hand")
    loader.update(ready=True)
    beating, inbox = asyncio.create_task(loader.beat()), bus.consume("by-hand")
    assert (await first_of(Survey, inbox)).split == "train"
    await bus.send("leader", Stop())
    assert await first_of(Finish, inbox) == Finish(generation=1, state="stopped")
    beating.cancel()
    assert await asyncio.to_thread(process.wait, 60) == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["state"] == "stopped"
