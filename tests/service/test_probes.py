"""/healthz, /readyz, /metrics and the log of a real service process."""

import asyncio
import json
import socket
import subprocess

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.base.tasks import cancel
from paceline.bus import keys
from paceline.bus.heartbeats import HeartbeatSender
from tests.system.harness import write_job


async def ready_beat(bus):
    return await anext(each.message async for each in bus.follow(keys.MEMBERS) if each.message.ready)


async def get(url):
    async with aiohttp.request("GET", url) as response:
        return response.status, await response.text()


@pytest.mark.parametrize("name", ["loader", "params"])
async def test_a_service_answers_its_probes_and_logs_json(name, tmp_path, bus, start_service):
    what = ("--shard", 0, "--shards", 1) if name == "params" else (write_job(tmp_path),)
    process = start_service(
        name, *what, "--http", "127.0.0.1:0", "--log-format", "json", stderr=subprocess.PIPE
    )
    beat = await ready_beat(bus)

    assert json.loads((await get(f"{beat.http}/healthz"))[1])["pid"] == process.pid
    assert await get(f"{beat.http}/readyz") == (200, '{"ready": true, "reason": null}')
    families = text_string_to_metric_families((await get(f"{beat.http}/metrics"))[1])
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["paceline_member_info"].labels == {
        "job_id": bus.job_id,
        "service": name,
        "member": beat.member,
    }
    assert (samples["paceline_ready"].value, samples["paceline_refused_messages_total"].value) == (1, 0)
    line = json.loads(await asyncio.to_thread(process.stderr.readline))
    assert (line["service"], line["member"], line["step"], line["level"]) == (name, beat.member, None, "INFO")


async def test_a_member_is_ready_only_while_it_takes_work(bus):
    heartbeats = HeartbeatSender(bus, "loader")
    assert heartbeats.why_unready() == "it has not reached Redis"
    beating = asyncio.create_task(heartbeats.beat())
    while heartbeats.why_unready() != "it is starting":
        await asyncio.sleep(0.01)
    heartbeats.update(ready=True)
    assert heartbeats.why_unready() is None
    heartbeats.update(leaving=True)
    assert heartbeats.why_unready() == "it is leaving"
    await cancel(beating)


def test_a_port_in_use_is_a_clear_error(tmp_path, start_service):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        process = start_service(
            "loader", write_job(tmp_path), "--http", address, stderr=subprocess.PIPE, text=True
        )
        errors = process.communicate()[1]
    assert process.returncode == 2
    assert f"cannot listen on {address}: Address already in use" in errors
    assert "Change --http" in errors
