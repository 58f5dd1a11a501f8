"""One real job, whose tokenizer, trainer and link are made slow in turn."""

import asyncio
import json
import os
import sys
from contextlib import suppress

import aiohttp
import psutil

from paceline.base.tasks import first
from paceline.bus import keys
from paceline.checkpoint.run_folder import OVERVIEW, SUMMARY
from paceline.dashboard.token import token_of
from tests.system.harness import DEADLINE_SECONDS, paceline, running, write_job

SLOW_TOKENIZER = """
import pathlib, sys, time
from paceline_tokenizer import cli, service

pause, encode = pathlib.Path(sys.argv.pop(1)), service.encode_chunk
service.encode_chunk = lambda *arguments: time.sleep(float(pause.read_text() or 0)) or encode(*arguments)
cli.main()
"""


async def slow_link(port, pause):
    """A proxy that holds back whatever passes through it."""

    async def carry(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(float(pause.read_text()))
                writer.write(data)
        writer.close()

    async def connect(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", await port)
        await first(carry(near_reader, far_writer), carry(far_reader, near_writer))

    return await asyncio.start_server(connect, "127.0.0.1", 0)


async def test_the_sentence_names_the_part_that_is_slow(tmp_path, access, bus, start_service):
    pauses = {cause: tmp_path / cause for cause in ("tokenizer", "trainer", "link")}
    for path in pauses.values():
        path.write_text("0.01")
    model = {"recipe": "recipes.py:Paced", "pace": str(pauses["trainer"])}
    job = write_job(tmp_path, 10**6, model=model, transport="tcp", train={"checkpoint_every": 10**6})
    port = asyncio.get_running_loop().create_future()
    proxy = await slow_link(port, pauses["link"])
    params = start_service("params", "--advertise", f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    coordinator, *_ = (start_service(name, job) for name in ("coordinator", "loader", "trainer"))
    tokenizer = [
        sys.executable,
        "-c",
        SLOW_TOKENIZER,
        pauses["tokenizer"],
        "serve",
        job,
        "--job-id",
        bus.job_id,
    ]

    async with asyncio.timeout(DEADLINE_SECONDS), proxy:
        beats = (each.message async for each in bus.follow(keys.MEMBERS))
        await anext(beat async for beat in beats if beat.service == "params" and beat.ready)
        port.set_result(listening_port(params))
        url = await anext(beat.http async for beat in beats if beat.service == "coordinator")
        headers = {"Authorization": f"Bearer {token_of(access.secret)}"}
        async with aiohttp.ClientSession(url, headers=headers) as session:
            with running(tokenizer, env=os.environ | access.environment()):
                for cause, pause, words in [
                    ("tokenizer", "1", "raise replicas.tokenizer"),
                    ("trainer", "0.3", "raise replicas.trainer"),
                    ("link", "0.2", "The link that carries the parameters is the bottleneck"),
                ]:
                    for name, path in pauses.items():
                        path.write_text(pause if name == cause else "0")
                    found = await bottleneck_once_felt(session, cause)
                    assert (found["cause"], words in found["sentence"]) == (cause, True), found
                await check_the_actions(session)
                assert await asyncio.to_thread(coordinator.wait) == 0

    # Over the whole run, any of the three may have taken longest.
    summary, overview = (json.loads((tmp_path / "run" / name).read_text()) for name in (SUMMARY, OVERVIEW))
    verb = "are" if overview["bottleneck"]["cause"] == "trainer" else "is"
    assert summary["bottleneck"] == overview["bottleneck"]["sentence"]
    assert f"{verb} the bottleneck" in summary["bottleneck"]
    paceline("trace", tmp_path / "run", "--steps", 50, "--to", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {each.get("cat") for each in events} >= {"loader", "tokenizer", "trainer", "params"}


def listening_port(process):
    return next(
        each.laddr.port for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"
    )


async def bottleneck_once_felt(session, cause):
    """Once every stage has been heard, and the slow part outweighs the last one, which is still in view."""
    parts = {"tokenizer": ["data"], "trainer": ["compute"], "link": ["pull", "push"]}[cause]
    while True:
        overview = await (await session.get("/api/v1/overview")).json()
        found, is_heard = overview["bottleneck"], all(each["busy"] is not None for each in overview["stages"])
        if found and is_heard and sum(found["shares"][part] for part in parts) > 0.5:
            return found
        await asyncio.sleep(0.2)


async def check_the_actions(session):
    """Of a job that has no launcher."""
    for replicas, status, words in [
        ({"trainer": 0}, 400, "counts from 1"),
        ({"trainers": 2}, 400, "Did you mean 'trainer'?"),
        ({"trainer": 2}, 409, "no launcher"),
    ]:
        response = await session.post("/api/v1/actions/scale", json={"replicas": replicas})
        assert (response.status, words in (await response.json())["error"]) == (status, True)
    assert (await session.post("/api/v1/actions/stop")).status == 202
