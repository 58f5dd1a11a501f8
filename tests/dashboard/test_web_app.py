"""The API and its guard. The server always listens on loopback, and is only told that it does not."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from paceline.base.errors import JobError
from paceline.dashboard.run_view import RunView
from paceline.dashboard.web_app import DashboardApp
from tests.dashboard.runs import line_of, write_run

TOKEN = {"Authorization": "Bearer right"}
READING = ["runs", "overview", "curves", "marks", "checkpoints", "samples", "samples/step-00000002.txt"]


@pytest.fixture
def folder(tmp_path):
    folder = write_run(tmp_path / "run", [line_of(1), line_of(2)])
    folder.files.write("samples/step-00000002.txt", b"<b>text</b>")
    return folder


@asynccontextmanager
async def serving(folder, host="127.0.0.1", token="right"):
    async def stop(body):
        if body:
            raise JobError("not now")
        stops.append(body)

    app, stops = web.Application(), []
    DashboardApp([RunView(folder)], host, token, {"stop": stop}).add_to(app)
    async with TestClient(TestServer(app, host="127.0.0.1")) as client:
        yield client, stops


async def statuses(client, headers=None):
    paths = ["/", *(f"/api/v1/{path}" for path in READING)]
    return {(await client.get(path, headers=headers)).status for path in paths}


async def test_on_loopback_reading_is_open_but_an_action_needs_the_token(folder):
    async with serving(folder) as (client, stops):
        assert await statuses(client) == await statuses(client, {"Host": "localhost:1"}) == {200}
        assert await statuses(client, {"Host": "another-site.example"}) == {401}
        for headers in (None, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
            assert (await client.post("/api/v1/actions/stop", headers=headers)).status == 401
        assert not stops
        assert (await client.post("/api/v1/actions/stop", headers=TOKEN)).status == 202
        assert stops == [{}]


async def test_beyond_loopback_everything_needs_the_token(folder):
    async with serving(folder, host="0.0.0.0") as (client, _):
        assert await statuses(client) == await statuses(client, {"Authorization": "Bearer wrong"}) == {401}
        assert await statuses(client, TOKEN) == {200}
        assert (await client.get("/?token=right")).status == 200


async def test_a_job_without_a_secret_lets_nobody_in(folder):
    async with serving(folder, host="0.0.0.0", token=None) as (client, _):
        for response in (await client.get("/api/v1/overview"), await client.post("/api/v1/actions/stop")):
            assert response.status == 403
            assert "PACELINE_SECRET" in (await response.json())["error"]


async def test_wrong_requests_are_told_what_is_wrong(folder):
    async with serving(folder) as (client, _):
        for method, path, body, status, words in [
            ("GET", "curves?first=-1", None, 400, "first must be a whole number"),
            ("GET", "overview?run=1", None, 404, "no run 1"),
            ("GET", "nothing", None, 404, "not found"),
            ("GET", "samples/..%2Fsummary.json", None, 404, "no sample"),
            ("POST", "actions/pause", None, 404, "['stop']"),
            ("POST", "actions/stop", "[", 400, "JSON object"),
            ("POST", "actions/stop", '{"a": 1}', 409, "not now"),
        ]:
            response = await client.request(method, f"/api/v1/{path}", data=body, headers=TOKEN)
            assert (response.status, words in (await response.json())["error"]) == (status, True), path


async def test_a_damaged_overview_leaves_what_the_summary_says(folder):
    folder.files.write("overview.json", b"{")
    folder.files.write("marks.json", b"\0")
    async with serving(folder) as (client, _):
        overview = await (await client.get("/api/v1/overview")).json()
        assert (overview["state"], overview["step"]) == ("succeeded", 2)
        assert await (await client.get("/api/v1/marks")).json() == {"marks": []}
